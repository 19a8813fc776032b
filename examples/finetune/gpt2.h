#pragma once

#include <heddle/heddle.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>

#include <nlohmann/json.hpp>

namespace heddle::finetune {

/// The defaults are GPT-2 124M.
struct Gpt2Config {
  int64_t layers = 12;
  int64_t vocab_size = 50257;
  int64_t positions = 1024;
  std::optional<int64_t> mlp_width;  ///< four times the width by default
  double dropout = 0.1;              ///< of the embeddings and of what each block adds
  FusedAttentionWithLayerNormOptions attention =
      FusedAttentionWithLayerNormOptions(768, 12).causal(true).output_projection(true).dropout(0.1);
  /// The pattern and the block size of block-sparse attention. Its other options are those of `attention`.
  std::optional<BlockSparseAttentionOptions> sparse;

  /// From and to Hugging Face's config.json. Throws for a model that is not GPT-2.
  static Gpt2Config from_json(const nlohmann::json& json);
  [[nodiscard]] nlohmann::json to_json() const;
};

class Gpt2 : public torch::nn::Module {
 public:
  explicit Gpt2(const Gpt2Config& config);

  /// From tokens [B, S] to the last hidden states [B, S, E].
  torch::Tensor hidden_states(const torch::Tensor& tokens);

  /// The vocabulary is padded to a width that matrix products like; only the first `vocab_size` logits are real.
  torch::Tensor padded_logits(const torch::Tensor& hidden);

  /// The mean cross-entropy of each token of [B, S + 1] given those before it. Unless `exact`, log-probabilities are
  /// rounded to the logits' type, which halves the memory that a training step moves.
  torch::Tensor loss(const torch::Tensor& tokens, bool exact);

  /// From now on, in training mode, `loss` covers only this rank's run of each sequence.
  void split_sequences(const Ranks& ranks) { ranks_ = ranks; }

  /// Loads Hugging Face's GPT2Model or GPT2LMHeadModel.
  void load_pretrained(const std::filesystem::path& folder);
  static const WeightRules& weight_rules();

  bool checkpoints_activations = false;

 private:
  [[nodiscard]] bool is_split() const { return is_training() && ranks_.size() > 1; }
  /// Attention that the fused module does not cover: block-sparse, or across ranks.
  torch::Tensor attend(const torch::Tensor& query, const torch::Tensor& key, const torch::Tensor& value);

  Gpt2Config config_;
  torch::nn::Embedding tokens_;
  torch::nn::Embedding positions_;
  torch::nn::ModuleList blocks_;
  torch::nn::LayerNorm norm_;
  BlockSparseAttention sparse_{nullptr};  ///< shared by the blocks, so that they share its layouts
  Ranks ranks_;
  torch::Tensor split_layout_;  ///< of all heads and the whole sequence
};

}  // namespace heddle::finetune
