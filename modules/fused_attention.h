#pragma once

#include <heddle/autograd/fused_attention.h>
#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/alibi.h>
#include <heddle/modules/attention_options.h>
#include <heddle/modules/batch_layout.h>
#include <heddle/modules/block_layer.h>
#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/fused_linear.h>
#include <heddle/modules/fused_norm.h>
#include <heddle/modules/rotary_embedding.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/pimpl.h>

namespace heddle {

using TensorShapes = std::map<std::string, std::vector<int64_t>>;

namespace modules {

/// The values of ProjectionOptions, which describes them.
struct ProjectionSettings {
  int64_t embed_dim = 0;
  int64_t num_heads = 0;
  std::optional<int64_t> num_kv_heads;
  std::optional<int64_t> head_dim;
  std::optional<int64_t> memory_dim;
  bool bias = true;
  bool output_projection = false;
  std::optional<bool> output_bias;
  bool output_gate = false;
  bool keys_as_values = false;
  std::optional<std::string> share_keys;
  std::optional<std::string> keys_from;
  bool alibi = false;
  bool sinks = false;
  TensorShapes tensors;
  std::optional<NormType> qk_norm;
  double qk_norm_eps = 1e-6;
  bool qk_norm_across_heads = false;
  bool value_norm = false;
  std::optional<RotaryOptions> rotary;
  std::optional<BlockSparseAttentionOptions> sparse;
  std::optional<LoraOptions> lora;
  at::TensorOptions placement;
};

}  // namespace modules

/// The options of FusedAttention and FusedAttentionWithLayerNorm, in addition to those of ModuleOptions.
template <typename Self>
class ProjectionOptions : public ModuleOptions<Self> {  // NOLINT(bugprone-crtp-constructor-accessibility): as its base
 public:
  /// All of this class's options as one value, to copy them between FusedAttention's and FusedAttentionWithLayerNorm's
  /// options.
  HEDDLE_ARG(modules::ProjectionSettings, projections, settings_)

  HEDDLE_ARG(int64_t, embed_dim, settings_.embed_dim)
  HEDDLE_ARG(int64_t, num_heads, settings_.num_heads)
  /// The number of key and value heads, for grouped-query attention. The default is `num_heads`.
  HEDDLE_ARG(std::optional<int64_t>, num_kv_heads, settings_.num_kv_heads)
  /// The head size. The default is `embed_dim / num_heads`.
  HEDDLE_ARG(std::optional<int64_t>, head_dim, settings_.head_dim)
  /// For cross-attention, the memory's width, if it differs from `embed_dim`. The module then has `q` and `kv` in place
  /// of `qkv`.
  HEDDLE_ARG(std::optional<int64_t>, memory_dim, settings_.memory_dim)
  /// Whether the projections have biases.
  HEDDLE_ARG(bool, bias, settings_.bias)
  /// Whether the module has the output projection `out`, which maps attention's output back to `embed_dim` channels.
  HEDDLE_ARG(bool, output_projection, settings_.output_projection)
  /// Whether `out` has a bias. The default is `bias`.
  HEDDLE_ARG(std::optional<bool>, output_bias, settings_.output_bias)
  /// Whether each head's output is multiplied by the sigmoid of a gate, as in Qwen3.5. In the projection, each head's
  /// rows of Q are then followed by as many rows for its gate.
  HEDDLE_ARG(bool, output_gate, settings_.output_gate)
  /// Whether the keys, before QK-norm and rotary positions, also serve as the values. `qkv` then has no rows of V.
  HEDDLE_ARG(bool, keys_as_values, settings_.keys_as_values)
  /// The name under which the module puts its keys and values into `BatchLayout::shared_keys`.
  HEDDLE_ARG(std::optional<std::string>, share_keys, settings_.share_keys)
  /// The `share_keys` of an earlier module, whose keys and values this one reads. It then has `q` in place of `qkv`.
  HEDDLE_ARG(std::optional<std::string>, keys_from, settings_.keys_from)
  /// Whether the module has the submodule `alibi`, whose slopes lower the scores of distant keys.
  HEDDLE_ARG(bool, alibi, settings_.alibi)
  /// Whether the module has attention sinks, in the parameter `sinks`: a logit for each head, which starts at 0.
  HEDDLE_ARG(bool, sinks, settings_.sinks)
  /// The shapes of learnable tensors for `score` to read. Each is the parameter `tensor_NAME`, which starts at 0.
  HEDDLE_ARG(TensorShapes, tensors, settings_.tensors)
  /// Turns on QK-norm with this kind of RMSNorm. `q_norm` and `k_norm` normalize each head before rotary positions.
  HEDDLE_ARG(std::optional<NormType>, qk_norm, settings_.qk_norm)
  HEDDLE_ARG(double, qk_norm_eps, settings_.qk_norm_eps)
  /// Whether `q_norm` and `k_norm` normalize all heads together, instead of each head.
  HEDDLE_ARG(bool, qk_norm_across_heads, settings_.qk_norm_across_heads)
  /// Whether each head of V goes through an RMSNorm that has no weight, with `qk_norm_eps`.
  HEDDLE_ARG(bool, value_norm, settings_.value_norm)
  HEDDLE_ARG(std::optional<RotaryOptions>, rotary, settings_.rotary)
  /// Makes attention block-sparse, with this pattern and block size.
  HEDDLE_ARG(std::optional<BlockSparseAttentionOptions>, sparse, settings_.sparse)
  /// LoRA, whose targets are `q`, `k`, `v` and `out`. The target `qkv` has one adapter for Q, K and V together.
  HEDDLE_ARG(std::optional<LoraOptions>, lora, settings_.lora)
  /// The device and the type in which the projections are created, which spares a large model a float32 copy on the
  /// host. It has no YAML key.
  HEDDLE_ARG(at::TensorOptions, placement, settings_.placement)

  void rotary(modules::EmptyBraces) = delete;  // Write RotaryOptions() or std::nullopt.
  void sparse(modules::EmptyBraces) = delete;  // Write the options or std::nullopt.
  void lora(modules::EmptyBraces) = delete;    // Write LoraOptions() or std::nullopt.

 private:
  modules::ProjectionSettings settings_;
};

class FusedAttentionImpl;

struct FusedAttentionOptions : ProjectionOptions<FusedAttentionOptions> {
  using Module = FusedAttentionImpl;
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

  /// The type of the input's norm.
  TORCH_ARG(NormType, norm_type) = NormType::kLayer;
  /// The epsilon of the input's norm.
  TORCH_ARG(double, eps) = 1e-5;
};

/// Binds the options to YAML keys of the same names. A key that is left out keeps its value.
HEDDLE_API void describe(yaml::Fields& fields, FusedAttentionOptions& options);
HEDDLE_API void describe(yaml::Fields& fields, FusedAttentionWithLayerNormOptions& options);

/// The members of FusedAttention and FusedAttentionWithLayerNorm. A member whose option is off is empty.
struct AttentionMembers {
  FusedLinear qkv{nullptr};  ///< the rows of Q, then K, then V
  FusedLinear q{nullptr};    ///< the Q projection, used instead of `qkv` when `memory_dim` or `keys_from` is set
  FusedLinear kv{nullptr};   ///< the K and V projections, used instead of `qkv` when `memory_dim` is set
  FusedLinear out{nullptr};
  FusedNorm q_norm{nullptr};
  FusedNorm k_norm{nullptr};
  RotaryEmbedding rotary{nullptr};
  BlockSparseAttention sparse{nullptr};  ///< caches the pattern's layouts
  Alibi alibi{nullptr};
  at::Tensor sinks;  ///< [num_heads]
  std::map<std::string, at::Tensor> tensors;
};

/// The QKV projection and multi-head attention, on `fused_attention`. Bad options throw c10::ValueError.
class HEDDLE_API FusedAttentionImpl : public torch::nn::Cloneable<FusedAttentionImpl>,
                                      public AttentionMembers,
                                      public BlockLayer {
 public:
  FusedAttentionImpl(int64_t embed_dim, int64_t num_heads)
      : FusedAttentionImpl(FusedAttentionOptions(embed_dim, num_heads)) {}
  explicit FusedAttentionImpl(FusedAttentionOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `input` is [B, S, E], or [B * S, E] when it is packed or the mask is 4-D. `mask` is [S, Sk], [B, S, Sk] or 4-D.
  /// With a `memory` [B, Sk, E], the keys and values are projected from the memory. Returns attention's output, with
  /// the input's leading axes.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                     const BatchLayout& batch = {});

  at::Tensor forward_in_block(const at::Tensor& input, const BatchLayout& batch) override {
    return forward(input, {}, {}, batch);
  }
  /// Adds the residual's pending update to its stream, and returns `forward` of the normalized sum. In FP8, that is
  /// faster than calling FusedNorm::forward_to_projection first.
  at::Tensor forward_pre_norm(Residual& residual, const NormWeights& norm, const at::Tensor& mask = {},
                              const at::Tensor& memory = {}, const BatchLayout& batch = {});

  /// `forward` that also returns the probabilities and the dropout mask. It always runs on the backend `materialized`,
  /// in quadratic memory.
  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  FusedAttentionOptions options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())})

 private:
  friend class TransformerBlockImpl;
  at::Tensor forward_after(autograd::PendingNorm& norm, const at::Tensor& mask, const at::Tensor& memory,
                           const BatchLayout& batch);
};

TORCH_MODULE(FusedAttention);

/// LayerNorm or RMSNorm, and then FusedAttention. The norm and the projection are one autograd node.
class HEDDLE_API FusedAttentionWithLayerNormImpl : public torch::nn::Cloneable<FusedAttentionWithLayerNormImpl>,
                                                   public AttentionMembers {
 public:
  FusedAttentionWithLayerNormImpl(int64_t embed_dim, int64_t num_heads)
      : FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions(embed_dim, num_heads)) {}
  explicit FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Returns attention's output and the normalized input, which a post-LN model uses as its residual.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  /// For a pre-norm model: adds the residual's pending update to its stream, in the norm's kernel, and returns
  /// attention's output.
  at::Tensor forward_pre_norm(Residual& residual, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                              const BatchLayout& batch = {});

  FusedAttentionOutputs forward_with_weights(const at::Tensor& input, const at::Tensor& mask = {},
                                             const at::Tensor& memory = {}, const BatchLayout& batch = {});

  FusedAttentionWithLayerNormOptions options;
  FusedNorm norm{nullptr};

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())})
};

TORCH_MODULE(FusedAttentionWithLayerNorm);

}  // namespace heddle
