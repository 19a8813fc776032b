#pragma once

// The QKV projection and attention, with an optional norm before them, and optional QK-norm and rotary positions
// between them. Q, K and V stay packed in one tensor, and so do their gradients. There is no output projection.
//
// `input` is [B, S, E], or [B * S, E] when there is `cu_seqlens` or a 4-D mask [B, ., ., S]. `qkv_weight` is
// [(H + 2 * Hkv) * D, E] as nn::Linear holds it, with the rows of Q, then K, then V; `qkv_bias` has an entry for each
// row. `mask` is [Sq, Sk], [B, Sq, Sk] or 4-D. The result, called the context, has the input's leading axes and H * D
// channels.
//
// A call that is wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/attention_options.h>
#include <heddle/autograd/linear.h>
#include <heddle/autograd/norm.h>
#include <heddle/autograd/rotary.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

namespace heddle {

/// The options of the fused attention functions, in addition to those of SharedOptions.
struct FusedAttentionFuncOptions : FunctionOptions<FusedAttentionFuncOptions> {
  /// The number of key and value heads, Hkv. It must divide `num_heads`, which is the default.
  TORCH_ARG(std::optional<int64_t>, num_kv_heads) = std::nullopt;
  /// The type of the input's norm. RMSNorm needs no `norm_bias`.
  TORCH_ARG(NormType, norm_type) = NormType::kLayer;
  /// The epsilon of the input's norm.
  TORCH_ARG(double, eps) = 1e-5;
  /// For cross-attention, the sequence [B, Sk, E] that the keys and values are projected from. It is not normalized.
  TORCH_ARG(at::Tensor, memory);
  /// A separate projection of `memory` to K and V, which lets the memory have any width. `qkv_weight` then has only the
  /// rows of Q.
  TORCH_ARG(LinearWeights, memory_weights);
  /// LoRA's update of `qkv_weight`.
  TORCH_ARG(LoraWeights, lora);

  /// Whether each head's output is multiplied by the sigmoid of a gate, as in Qwen3.5. In `qkv_weight`, each head's
  /// rows of Q are then followed by as many rows for its gate.
  TORCH_ARG(bool, output_gate) = false;
  /// Whether the keys, before QK-norm and rotary positions, also serve as the values. `qkv_weight` then has no rows of
  /// V.
  TORCH_ARG(bool, keys_as_values) = false;
  /// Whether each head of V goes through an RMSNorm that has no weight, with `qk_norm_eps`.
  TORCH_ARG(bool, value_norm) = false;

  /// The weights [D] of QK-norm, which is an RMSNorm over each head of Q and of K, before rotary positions.
  TORCH_ARG(at::Tensor, query_norm_weight);
  TORCH_ARG(at::Tensor, key_norm_weight);
  TORCH_ARG(NormType, qk_norm_type) = NormType::kRms;
  TORCH_ARG(double, qk_norm_eps) = 1e-6;
  /// Whether QK-norm normalizes all heads together, instead of each head. Its weights are then [H * D] and [Hkv * D].
  TORCH_ARG(bool, qk_norm_across_heads) = false;
  /// The tables by which Q and K are rotated. They cannot be combined with a memory.
  TORCH_ARG(RotaryTables, rotary);

  /// The cumulative lengths of the sequences that are packed into the input's B * S tokens, as in `packed_attention`.
  /// Packed sequences cannot be combined with a memory or masks.
  TORCH_ARG(at::Tensor, cu_seqlens);
  TORCH_ARG(int64_t, max_seqlen) = 0;
  /// A block layout, as in `block_sparse_attention`.
  TORCH_ARG(at::Tensor, layout);
  TORCH_ARG(int64_t, block_size) = 16;
};

/// Projects `input` to Q, K and V, and returns attention's output, the context.
HEDDLE_API at::Tensor fused_attention(const at::Tensor& input, const at::Tensor& qkv_weight,
                                      const std::optional<at::Tensor>& qkv_bias, int64_t num_heads,
                                      const std::optional<at::Tensor>& mask = {},
                                      const FusedAttentionFuncOptions& options = {});

/// `fused_attention` after a norm. Returns the context and the norm's output, which a post-LN model uses as its
/// residual. That output is differentiable, and keeps the input's type under autocast. `norm_weight` and `norm_bias`
/// are [E].
HEDDLE_API std::tuple<at::Tensor, at::Tensor> fused_attention_with_layer_norm(
    const at::Tensor& input, const at::Tensor& norm_weight, const at::Tensor& norm_bias, const at::Tensor& qkv_weight,
    const std::optional<at::Tensor>& qkv_bias, int64_t num_heads, const std::optional<at::Tensor>& mask = {},
    const FusedAttentionFuncOptions& options = {});

/// The weights of `fused_attention_with_weights`. All but `qkv_weight` are optional.
struct FusedAttentionWeights {
  at::Tensor qkv_weight;
  at::Tensor qkv_bias;
  at::Tensor norm_weight;
  at::Tensor norm_bias;
};

struct FusedAttentionOutputs {
  at::Tensor context;
  at::Tensor normed;         ///< undefined without a norm
  at::Tensor probabilities;  ///< [B, H, S, Sk], from before dropout; differentiable
  at::Tensor dropout_mask;   ///< bool [B, H, S, Sk], true where a probability is not dropped
};

/// `fused_attention` or `fused_attention_with_layer_norm` on the `materialized` backend, which also returns its
/// probabilities and dropout mask.
HEDDLE_API FusedAttentionOutputs fused_attention_with_weights(const at::Tensor& input,
                                                              const FusedAttentionWeights& weights, int64_t num_heads,
                                                              const std::optional<at::Tensor>& mask = {},
                                                              const FusedAttentionFuncOptions& options = {});

}  // namespace heddle
