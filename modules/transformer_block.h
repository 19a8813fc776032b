#pragma once

#include <heddle/modules/fused_attention.h>
#include <heddle/modules/fused_mlp.h>
#include <heddle/modules/fused_norm.h>

namespace heddle {

/// Where a block normalizes around each of its layers f.
enum class NormPlacement : uint8_t {
  kPre,       ///< x + f(norm(x)), as in GPT-2 and Llama
  kPost,      ///< norm(x + f(x)), as in BERT
  kSandwich,  ///< x + norm(f(norm(x))), as in Gemma
};

struct TransformerBlockOptions {
  static constexpr const char* kType = "TransformerBlock";

  TransformerBlockOptions() = default;
  explicit TransformerBlockOptions(FusedAttentionOptions attention) : attention_(std::move(attention)) {}

  /// Both kinds of attention get an output projection. The other layers' `embed_dim` defaults to this one's.
  TORCH_ARG(FusedAttentionOptions, attention);
  /// It reads the memory. Its `num_heads` also defaults to that of `attention`.
  TORCH_ARG(std::optional<FusedAttentionOptions>, cross_attention);
  TORCH_ARG(FusedMlpOptions, mlp);
  TORCH_ARG(NormType, norm_type) = NormType::kLayer;
  TORCH_ARG(double, eps) = 1e-5;
  TORCH_ARG(NormPlacement, norm_placement) = NormPlacement::kPre;
  /// It applies to what each layer adds, in training mode.
  TORCH_ARG(double, dropout) = 0;

 public:
  void cross_attention(modules::EmptyBraces) = delete;  // Write FusedAttentionOptions() or std::nullopt.
};

/// Binds the options to YAML keys of the same names.
HEDDLE_API void describe(yaml::Fields& fields, TransformerBlockOptions& options);

/// Self-attention, optionally cross-attention, and an MLP, each with its norm and its residual. Bad options throw
/// c10::ValueError.
class HEDDLE_API TransformerBlockImpl : public torch::nn::Cloneable<TransformerBlockImpl> {
 public:
  /// A layer's norms are registered as `NAME_norm` and `NAME_output_norm`.
  struct Norms {
    FusedNorm main{nullptr};
    FusedNorm of_output{nullptr};  ///< only under kSandwich
  };

  explicit TransformerBlockImpl(TransformerBlockOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `mask` and `batch` are self-attention's. Cross-attention takes `memory` and `memory_mask`, and the batch's cache.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                     const BatchLayout& batch = {}, const at::Tensor& memory_mask = {});
  /// The same for blocks in a row. It leaves its last update for the next norm to add, which saves a pass over memory.
  [[nodiscard]] Residual forward_residual(Residual residual, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                                          const BatchLayout& batch = {}, const at::Tensor& memory_mask = {});

  TransformerBlockOptions options;
  FusedAttention attention{nullptr};
  FusedAttention cross_attention{nullptr};  ///< empty without that option
  FusedMlp mlp{nullptr};
  Norms attention_norms;
  Norms cross_attention_norms;
  Norms mlp_norms;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())}, {4, torch::nn::AnyValue(at::Tensor())})

 private:
  Norms register_norms(const std::string& layer);
  void add_layer(Residual& residual, Norms& norms, const std::function<at::Tensor(const at::Tensor&)>& layer) const;
};

TORCH_MODULE(TransformerBlock);

}  // namespace heddle
