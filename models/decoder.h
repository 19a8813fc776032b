#pragma once

#include <heddle/models/decoder_config.h>
#include <torch/nn/modules/container/modulelist.h>

namespace heddle::models {

/// The model that a DecoderConfig describes. A family that has more modules derives from it.
class Decoder : public LanguageModel {
 public:
  /// `finish` must follow.
  Decoder(const DecoderConfig& config, const BuildOptions& options);

  /// Draws a fresh model's weights, and places the model.
  void finish(const DecoderConfig& config, const BuildOptions& options);

  at::Tensor hidden_states(const at::Tensor& tokens, const BatchLayout& batch) override;

 protected:
  /// Also takes the checkpoint of a model without its head.
  [[nodiscard]] LazyTensors in_current_form(const LazyTensors& checkpoint) override;

  /// Maps tokens [B, S] to the first block's input.
  [[nodiscard]] at::Tensor first_stream(const at::Tensor& tokens) const;
  /// Returns a table of tokens, whose rows are not initialized yet.
  [[nodiscard]] torch::nn::Embedding make_table(int64_t rows, int64_t width) const;

  /// The matrices are made where they stay, so that a large model needs no float32 copy in the host's memory.
  at::TensorOptions placement_;
  torch::nn::ModuleList blocks_{nullptr};
  FusedNorm norm_{nullptr};

 private:
  std::optional<int64_t> padding_token_;
  double embedding_scale_;
};

}  // namespace heddle::models
