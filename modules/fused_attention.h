#pragma once

#include <heddle/autograd/fused_attention.h>
#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/alibi.h>
#include <heddle/modules/attention_options.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/pimpl.h>

namespace heddle {

/// The options of both fused modules, beside those of ModuleOptions.
template <typename Self>
class ProjectionOptions : public ModuleOptions<Self> {  // NOLINT(bugprone-crtp-constructor-accessibility): as its base
 public:
  HEDDLE_ARG(int64_t, embed_dim, embed_dim_)
  HEDDLE_ARG(int64_t, num_heads, num_heads_)
  /// Key and value heads, each serving a group of query heads. The default is `num_heads`.
  HEDDLE_ARG(std::optional<int64_t>, num_kv_heads, num_kv_heads_)
  /// The default is `embed_dim / num_heads`.
  HEDDLE_ARG(std::optional<int64_t>, head_dim, head_dim_)
  /// Whether the projections have biases.
  HEDDLE_ARG(bool, bias, bias_)
  /// Whether the context goes through `out`, back to `embed_dim` channels.
  HEDDLE_ARG(bool, output_projection, output_projection_)
  /// Whether the module has the submodule `alibi`, whose slopes lower the scores of distant keys.
  HEDDLE_ARG(bool, alibi, alibi_)
  /// Whether it has the parameter `sinks`: a logit for each head, which starts at 0.
  HEDDLE_ARG(bool, sinks, sinks_)

 private:
  int64_t embed_dim_ = 0;
  int64_t num_heads_ = 0;
  std::optional<int64_t> num_kv_heads_;
  std::optional<int64_t> head_dim_;
  bool bias_ = true;
  bool output_projection_ = false;
  bool alibi_ = false;
  bool sinks_ = false;
};

struct FusedAttentionOptions : ProjectionOptions<FusedAttentionOptions> {
  static constexpr const char* kType = "FusedAttention";

  FusedAttentionOptions() = default;
  FusedAttentionOptions(int64_t embed_dim, int64_t num_heads) { this->embed_dim(embed_dim).num_heads(num_heads); }
};

struct FusedAttentionWithLayerNormOptions : ProjectionOptions<FusedAttentionWithLayerNormOptions> {
  static constexpr const char* kType = "FusedAttentionWithLayerNorm";

  FusedAttentionWithLayerNormOptions() = default;
  FusedAttentionWithLayerNormOptions(int64_t embed_dim, int64_t num_heads) {
    this->embed_dim(embed_dim).num_heads(num_heads);
  }

  /// LayerNorm's epsilon.
  TORCH_ARG(double, eps) = 1e-5;
};

/// How one batch is laid out. Make it once, and give it to every layer.
struct BatchLayout {
  /// Integer [B], optional: each batch entry sees only that many leading keys.
  at::Tensor key_lengths;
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
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                     const BatchLayout& batch = {});

  /// Also returns the probabilities and the dropout mask. It runs on `materialized`, whatever `backend` says.
  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  FusedAttentionOptions options;
  torch::nn::Linear qkv{nullptr};  ///< the rows of Q, then K, then V
  torch::nn::Linear out{nullptr};  ///< empty without `output_projection`
  Alibi alibi{nullptr};            ///< empty without that option
  at::Tensor sinks;                ///< [num_heads]; undefined without that option

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())})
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
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  FusedAttentionWithLayerNormOptions options;
  torch::nn::LayerNorm norm{nullptr};
  torch::nn::Linear qkv{nullptr};
  torch::nn::Linear out{nullptr};
  Alibi alibi{nullptr};
  at::Tensor sinks;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())})
};

TORCH_MODULE(FusedAttentionWithLayerNorm);

}  // namespace heddle
