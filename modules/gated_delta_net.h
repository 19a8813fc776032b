#pragma once

#include <heddle/modules/attention_options.h>
#include <heddle/modules/block_layer.h>
#include <heddle/modules/fused_linear.h>
#include <heddle/modules/fused_norm.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>

namespace heddle {

class GatedDeltaNetImpl;

struct GatedDeltaNetOptions {
  using Module = GatedDeltaNetImpl;
  static constexpr const char* kType = "GatedDeltaNet";

  GatedDeltaNetOptions() = default;
  GatedDeltaNetOptions(int64_t embed_dim, int64_t num_heads) : embed_dim_(embed_dim), num_heads_(num_heads) {}

  TORCH_ARG(int64_t, embed_dim) = 0;
  /// The number of value heads, each of which has a state.
  TORCH_ARG(int64_t, num_heads) = 0;
  /// The number of query and key heads, each serving a group of value heads. The default is `num_heads`.
  TORCH_ARG(std::optional<int64_t>, num_key_heads);
  /// The size of a query or key head. The default is `embed_dim / num_heads`.
  TORCH_ARG(std::optional<int64_t>, head_dim);
  /// The size of a value head. The default is `head_dim`.
  TORCH_ARG(std::optional<int64_t>, value_head_dim);
  /// The kernel size of the causal convolution.
  TORCH_ARG(int64_t, convolution_size) = 4;
  /// The epsilon of the gated norm.
  TORCH_ARG(double, eps) = 1e-6;
  /// LoRA, whose targets are `qkv`, `z`, `b`, `a` and `out`.
  TORCH_ARG(std::optional<LoraOptions>, lora);
  /// The device and the type in which the projections are created, which spares a large model a float32 copy on the
  /// host. It has no YAML key.
  TORCH_ARG(at::TensorOptions, placement);

 public:
  void lora(modules::EmptyBraces) = delete;  // Write LoraOptions() or std::nullopt.
};

/// Binds the options to YAML keys of the same names.
HEDDLE_API void describe(yaml::Fields& fields, GatedDeltaNetOptions& options);

/// The recurrent layer of Gated DeltaNet (Yang et al., 2025) and Qwen3.5. Q, K and V go through a causal convolution
/// and SiLU, and then through `gated_delta_rule`, with beta = sigmoid(b) and log_decay = -exp(A_log) softplus(a +
/// dt_bias). Each head's result goes through an RMSNorm and is multiplied by SiLU(z). Bad options throw
/// c10::ValueError.
class HEDDLE_API GatedDeltaNetImpl : public torch::nn::Cloneable<GatedDeltaNetImpl>, public BlockLayer {
 public:
  GatedDeltaNetImpl(int64_t embed_dim, int64_t num_heads)
      : GatedDeltaNetImpl(GatedDeltaNetOptions(embed_dim, num_heads)) {}
  explicit GatedDeltaNetImpl(GatedDeltaNetOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Maps [B, S, E], or packed [B * S, E], to the same shape. `batch` may have one of `cu_seqlens`, `key_lengths`,
  /// `cache` and a mask from `padding_mask`. Padding is read as zeros, and its outputs are zeros. Any other mask, or
  /// context parallelism, throws c10::ValueError.
  at::Tensor forward(const at::Tensor& input, const BatchLayout& batch = {});
  at::Tensor forward_in_block(const at::Tensor& input, const BatchLayout& batch) override {
    return forward(input, batch);
  }

  GatedDeltaNetOptions options;
  FusedLinear qkvz{nullptr};  ///< the rows of Q, then K, then V, then the norm's gate z
  FusedLinear ba{nullptr};    ///< the rows of b, and then those of a
  at::Tensor convolution;     ///< [the channels of Q, K and V, 1, convolution_size], as nn::Conv1d holds it
  at::Tensor a_log;           ///< the parameter `A_log`, [num_heads]
  at::Tensor dt_bias;         ///< [num_heads]
  FusedNorm norm{nullptr};    ///< over a value head
  FusedLinear out{nullptr};

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(BatchLayout())})

 private:
  friend class TransformerBlockImpl;
  /// With `pending`, that norm computes the input, and `input` is its stand-in.
  at::Tensor mix(const at::Tensor& input, const BatchLayout& batch, autograd::PendingNorm* pending);
};

TORCH_MODULE(GatedDeltaNet);

}  // namespace heddle
