#pragma once

#include <heddle/autograd/fused_attention.h>
#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/pimpl.h>

namespace heddle {

struct HEDDLE_API FusedAttentionOptions {
  static constexpr const char* kType = "FusedAttention";

  FusedAttentionOptions() = default;
  FusedAttentionOptions(int64_t embed_dim, int64_t num_heads) : embed_dim_(embed_dim), num_heads_(num_heads) {}

  TORCH_ARG(int64_t, embed_dim) = 0;
  TORCH_ARG(int64_t, num_heads) = 0;
  /// Key and value heads, each serving a group of query heads. The default is `num_heads`.
  TORCH_ARG(std::optional<int64_t>, num_kv_heads) = std::nullopt;
  /// The default is `embed_dim / num_heads`.
  TORCH_ARG(std::optional<int64_t>, head_dim) = std::nullopt;
  /// Whether the projections have biases.
  TORCH_ARG(bool, bias) = true;
  /// Whether the context goes through `out`, back to `embed_dim` channels.
  TORCH_ARG(bool, output_projection) = false;
  TORCH_ARG(bool, causal) = false;
  /// The probability of dropping an attention weight, in training mode.
  TORCH_ARG(double, dropout) = 0.0;
  /// These are as in AttentionOptions.
  TORCH_ARG(std::optional<double>, scale) = std::nullopt;
  TORCH_ARG(int64_t, window_left) = -1;
  TORCH_ARG(int64_t, window_right) = -1;
  TORCH_ARG(double, softcap) = 0.0;
  TORCH_ARG(std::string, backend) = "auto";

 public:
  /// Sets `dropout` to 1 - `probability`, which is in (0, 1].
  FusedAttentionOptions& keep_prob(double probability);
};

/// Those of FusedAttentionOptions, and `eps`.
struct HEDDLE_API FusedAttentionWithLayerNormOptions {
  static constexpr const char* kType = "FusedAttentionWithLayerNorm";

  FusedAttentionWithLayerNormOptions() = default;
  FusedAttentionWithLayerNormOptions(int64_t embed_dim, int64_t num_heads)
      : embed_dim_(embed_dim), num_heads_(num_heads) {}

  TORCH_ARG(int64_t, embed_dim) = 0;
  TORCH_ARG(int64_t, num_heads) = 0;
  TORCH_ARG(std::optional<int64_t>, num_kv_heads) = std::nullopt;
  TORCH_ARG(std::optional<int64_t>, head_dim) = std::nullopt;
  TORCH_ARG(bool, bias) = true;
  TORCH_ARG(bool, output_projection) = false;
  TORCH_ARG(bool, causal) = false;
  TORCH_ARG(double, dropout) = 0.0;
  TORCH_ARG(std::optional<double>, scale) = std::nullopt;
  TORCH_ARG(int64_t, window_left) = -1;
  TORCH_ARG(int64_t, window_right) = -1;
  TORCH_ARG(double, softcap) = 0.0;
  TORCH_ARG(std::string, backend) = "auto";
  /// LayerNorm's epsilon.
  TORCH_ARG(double, eps) = 1e-5;

 public:
  FusedAttentionWithLayerNormOptions& keep_prob(double probability);
};

/// Binds the options to YAML keys of the same names. A key that is left out keeps its value.
HEDDLE_API void describe(yaml::Fields& fields, FusedAttentionOptions& options);
HEDDLE_API void describe(yaml::Fields& fields, FusedAttentionWithLayerNormOptions& options);

/// The QKV projection and multi-head attention as one autograd node. Bad options throw c10::ValueError.
class HEDDLE_API FusedAttentionImpl : public torch::nn::Cloneable<FusedAttentionImpl> {
 public:
  FusedAttentionImpl(int64_t embed_dim, int64_t num_heads)
      : FusedAttentionImpl(FusedAttentionOptions(embed_dim, num_heads)) {}
  explicit FusedAttentionImpl(FusedAttentionOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `input` is [B, S, E], or [B * S, E] beside a 4-D mask. `mask` is [S, Sk], [B, S, Sk] or 4-D. With a `memory`
  /// [B, Sk, E], keys and values come from that. Returns the context, with the input's leading axes.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {}, const at::Tensor& memory = {});

  /// Also returns the probabilities and the dropout mask. It runs on `materialized`, whatever `backend` says.
  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {});

  FusedAttentionOptions options;
  torch::nn::Linear qkv{nullptr};  ///< the rows of Q, then K, then V
  torch::nn::Linear out{nullptr};  ///< empty without `output_projection`

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(FusedAttention);

/// LayerNorm, then FusedAttention, as one autograd node.
class HEDDLE_API FusedAttentionWithLayerNormImpl : public torch::nn::Cloneable<FusedAttentionWithLayerNormImpl> {
 public:
  FusedAttentionWithLayerNormImpl(int64_t embed_dim, int64_t num_heads)
      : FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions(embed_dim, num_heads)) {}
  explicit FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Returns the context and the normalized input, which a post-LN model takes for its residual.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {});

  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {});

  FusedAttentionWithLayerNormOptions options;
  torch::nn::LayerNorm norm{nullptr};
  torch::nn::Linear qkv{nullptr};
  torch::nn::Linear out{nullptr};

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(FusedAttentionWithLayerNorm);

}  // namespace heddle
