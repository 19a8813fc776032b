#pragma once

// (LayerNorm,) the QKV projection and attention as one autograd node. There is no output projection.
//
// `input` is [B, S, E], or [B * S, E] beside a 4-D mask [B, ., ., S]. `qkv_weight` is [(H + 2 * Hkv) * D, E] as
// nn::Linear holds it, with the rows of Q, then K, then V; `qkv_bias` has an entry for each row. `mask` is [Sq, Sk],
// [B, Sq, Sk] or 4-D. The context has the input's leading axes and H * D channels.
//
// A call that is wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/attention_options.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

namespace heddle {

/// Has the options of SharedOptions.
struct FusedAttentionFuncOptions : FunctionOptions<FusedAttentionFuncOptions> {
  /// Hkv, which divides the number of heads. The default is that number.
  TORCH_ARG(std::optional<int64_t>, num_kv_heads) = std::nullopt;
  /// LayerNorm's epsilon.
  TORCH_ARG(double, eps) = 1e-5;
  /// [B, Sk, E]: for cross-attention, what keys and values are projected from. It is not normalized.
  TORCH_ARG(at::Tensor, memory);
};

/// Returns the context.
HEDDLE_API at::Tensor fused_attention(const at::Tensor& input, const at::Tensor& qkv_weight,
                                      const std::optional<at::Tensor>& qkv_bias, int64_t num_heads,
                                      const std::optional<at::Tensor>& mask = {},
                                      const FusedAttentionFuncOptions& options = {});

/// Returns the context and the LayerNorm's output. That keeps the input's type under autocast and is differentiable,
/// for the residual of a post-LN model. `norm_weight` and `norm_bias` are [E].
HEDDLE_API std::tuple<at::Tensor, at::Tensor> fused_attention_with_layer_norm(
    const at::Tensor& input, const at::Tensor& norm_weight, const at::Tensor& norm_bias, const at::Tensor& qkv_weight,
    const std::optional<at::Tensor>& qkv_bias, int64_t num_heads, const std::optional<at::Tensor>& mask = {},
    const FusedAttentionFuncOptions& options = {});

/// The bias is optional, and so are LayerNorm's two together.
struct FusedAttentionWeights {
  at::Tensor qkv_weight;
  at::Tensor qkv_bias;
  at::Tensor norm_weight;
  at::Tensor norm_bias;
};

struct FusedAttentionOutputs {
  at::Tensor context;
  at::Tensor normed;         ///< undefined without LayerNorm
  at::Tensor probabilities;  ///< [B, H, S, Sk], from before dropout; differentiable
  at::Tensor dropout_mask;   ///< likewise, bool, true where kept
};

/// Either of the above on the `materialized` backend, which also returns its probabilities and dropout mask.
HEDDLE_API FusedAttentionOutputs fused_attention_with_weights(const at::Tensor& input,
                                                              const FusedAttentionWeights& weights, int64_t num_heads,
                                                              const std::optional<at::Tensor>& mask = {},
                                                              const FusedAttentionFuncOptions& options = {});

}  // namespace heddle
