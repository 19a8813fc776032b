#pragma once

#include <heddle/autograd/fused_attention.h>
#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/alibi.h>
#include <heddle/modules/attention_options.h>
#include <heddle/modules/batch_layout.h>
#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/fused_norm.h>
#include <heddle/modules/lora.h>
#include <heddle/modules/rotary_embedding.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/pimpl.h>

namespace heddle {

using TensorShapes = std::map<std::string, std::vector<int64_t>>;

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
  /// The width of the memory, if it has its own. The module then has `q` and `kv` in place of `qkv`.
  HEDDLE_ARG(std::optional<int64_t>, memory_dim, memory_dim_)
  /// Whether the projections have biases.
  HEDDLE_ARG(bool, bias, bias_)
  /// Whether the context goes through `out`, back to `embed_dim` channels.
  HEDDLE_ARG(bool, output_projection, output_projection_)
  /// Whether `out` has a bias. The default is `bias`.
  HEDDLE_ARG(std::optional<bool>, output_bias, output_bias_)
  /// Whether the module has the submodule `alibi`, whose slopes lower the scores of distant keys.
  HEDDLE_ARG(bool, alibi, alibi_)
  /// Whether it has the parameter `sinks`: a logit for each head, which starts at 0.
  HEDDLE_ARG(bool, sinks, sinks_)
  /// The shapes of learnable tensors for `score` to read. Each is the parameter `tensor_NAME`, which starts at 0.
  HEDDLE_ARG(TensorShapes, tensors, tensors_)
  /// The type of the RMSNorms `q_norm` and `k_norm` over each head, which come before the rotation.
  HEDDLE_ARG(std::optional<NormType>, qk_norm, qk_norm_)
  HEDDLE_ARG(double, qk_norm_eps, qk_norm_eps_)
  HEDDLE_ARG(std::optional<RotaryOptions>, rotary, rotary_)
  /// A block pattern and its block size.
  HEDDLE_ARG(std::optional<BlockSparseAttentionOptions>, sparse, sparse_)
  /// Its targets are `q`, `k`, `v` and `out`. The target `qkv` has one adapter for the first three together.
  HEDDLE_ARG(std::optional<LoraOptions>, lora, lora_)
  /// The device and the type in which the projections are made, so that a large model needs no copy. It is no YAML key.
  HEDDLE_ARG(at::TensorOptions, placement, placement_)

  void rotary(modules::EmptyBraces) = delete;  // Write RotaryOptions() or std::nullopt.
  void sparse(modules::EmptyBraces) = delete;  // Write the options or std::nullopt.
  void lora(modules::EmptyBraces) = delete;    // Write LoraOptions() or std::nullopt.

 private:
  int64_t embed_dim_ = 0;
  int64_t num_heads_ = 0;
  std::optional<int64_t> num_kv_heads_;
  std::optional<int64_t> head_dim_;
  std::optional<int64_t> memory_dim_;
  bool bias_ = true;
  bool output_projection_ = false;
  std::optional<bool> output_bias_;
  bool alibi_ = false;
  bool sinks_ = false;
  TensorShapes tensors_;
  std::optional<NormType> qk_norm_;
  double qk_norm_eps_ = 1e-6;
  std::optional<RotaryOptions> rotary_;
  std::optional<BlockSparseAttentionOptions> sparse_;
  std::optional<LoraOptions> lora_;
  at::TensorOptions placement_;
};

struct FusedAttentionOptions : ProjectionOptions<FusedAttentionOptions> {
  static constexpr const char* kType = "FusedAttention";

  FusedAttentionOptions() = default;
  FusedAttentionOptions(int64_t embed_dim, int64_t num_heads) { this->embed_dim(embed_dim).num_heads(num_heads); }

  HEDDLE_OWN_ARGS(FusedAttentionOptions, ProjectionOptions, embed_dim, num_heads, num_kv_heads, head_dim, bias,
                  output_projection, causal, dropout, scale, window_left, window_right, softcap, backend)
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): as HEDDLE_OWN_ARGS
  FusedAttentionOptions& keep_prob(double probability) { return ModuleOptions::keep_prob(probability); }
};

struct FusedAttentionWithLayerNormOptions : ProjectionOptions<FusedAttentionWithLayerNormOptions> {
  static constexpr const char* kType = "FusedAttentionWithLayerNorm";

  FusedAttentionWithLayerNormOptions() = default;
  FusedAttentionWithLayerNormOptions(int64_t embed_dim, int64_t num_heads) {
    this->embed_dim(embed_dim).num_heads(num_heads);
  }

  /// These two are the input's norm's.
  TORCH_ARG(NormType, norm_type) = NormType::kLayer;
  TORCH_ARG(double, eps) = 1e-5;

 public:
  HEDDLE_OWN_ARGS(FusedAttentionWithLayerNormOptions, ProjectionOptions, embed_dim, num_heads, num_kv_heads, head_dim,
                  bias, output_projection, causal, dropout, scale, window_left, window_right, softcap, backend)
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): as HEDDLE_OWN_ARGS
  FusedAttentionWithLayerNormOptions& keep_prob(double probability) { return ModuleOptions::keep_prob(probability); }
};

/// Binds the options to YAML keys of the same names. A key that is left out keeps its value.
HEDDLE_API void describe(yaml::Fields& fields, FusedAttentionOptions& options);
HEDDLE_API void describe(yaml::Fields& fields, FusedAttentionWithLayerNormOptions& options);

/// The members of both fused modules. Those whose option is off are empty.
struct AttentionMembers {
  torch::nn::Linear qkv{nullptr};  ///< the rows of Q, then K, then V
  torch::nn::Linear q{nullptr};    ///< These two take its place beside `memory_dim`.
  torch::nn::Linear kv{nullptr};
  torch::nn::Linear out{nullptr};
  Lora lora{nullptr};
  FusedNorm q_norm{nullptr};
  FusedNorm k_norm{nullptr};
  RotaryEmbedding rotary{nullptr};
  BlockSparseAttention sparse{nullptr};  ///< It keeps the pattern's layouts.
  Alibi alibi{nullptr};
  at::Tensor sinks;  ///< [num_heads]
  std::map<std::string, at::Tensor> tensors;
};

/// The QKV projection and multi-head attention as one autograd node. Bad options throw c10::ValueError.
class HEDDLE_API FusedAttentionImpl : public torch::nn::Cloneable<FusedAttentionImpl>, public AttentionMembers {
 public:
  FusedAttentionImpl(int64_t embed_dim, int64_t num_heads)
      : FusedAttentionImpl(FusedAttentionOptions(embed_dim, num_heads)) {}
  explicit FusedAttentionImpl(FusedAttentionOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `input` is [B, S, E], or [B * S, E] when packed or beside a 4-D mask. `mask` is [S, Sk], [B, S, Sk] or 4-D. With a
  /// `memory` [B, Sk, E], keys and values come from that. Returns the context, with the input's leading axes.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                     const BatchLayout& batch = {});

  /// Also returns the probabilities and the dropout mask. It runs on `materialized`, whatever `backend` says.
  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  FusedAttentionOptions options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())})
};

TORCH_MODULE(FusedAttention);

/// LayerNorm or RMSNorm, then FusedAttention, as one autograd node.
class HEDDLE_API FusedAttentionWithLayerNormImpl : public torch::nn::Cloneable<FusedAttentionWithLayerNormImpl>,
                                                   public AttentionMembers {
 public:
  FusedAttentionWithLayerNormImpl(int64_t embed_dim, int64_t num_heads)
      : FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions(embed_dim, num_heads)) {}
  explicit FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Returns the context and the normalized input, which a post-LN model takes for its residual.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  /// For a pre-norm model. Its norm also adds the residual's update to the stream. Returns the context.
  at::Tensor forward_pre_norm(Residual& residual, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                              const BatchLayout& batch = {});

  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  FusedAttentionWithLayerNormOptions options;
  torch::nn::LayerNorm norm{nullptr};
  FusedNorm rms_norm{nullptr};  ///< It takes the place and the name of `norm` when `norm_type` says so.

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())})
};

TORCH_MODULE(FusedAttentionWithLayerNorm);

}  // namespace heddle
