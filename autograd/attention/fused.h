#pragma once

// The fused attention, for its public functions and its modules. It is two autograd nodes: the projection, which gives
// packed Q, K and V, and attention on those. A KV cache, context parallelism and the options that change K or V need
// the heads as tensors of their own, so there each operation after the projection is a node.

#include <heddle/autograd/fused_attention.h>
#include <heddle/autograd/layers/residual.h>
#include <heddle/autograd/support/checks.h>

#include <functional>

namespace heddle::autograd {

/// Computes attention's output [B, H, S, D] from Q, K and V, a mask that broadcasts to [B, H, S, Sk], and the options.
using AttendFunction = std::function<at::Tensor(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                                const at::Tensor& mask, const SharedOptions& options)>;

struct FusedAttentionArguments {
  at::Tensor input;
  LinearWeights qkv;
  int64_t heads = 0;
  at::Tensor mask;
  at::Tensor norm_weight;  ///< undefined where the input is not normalized
  at::Tensor norm_bias;
  /// When set, it runs in place of the attention node, as a KV cache and context parallelism do.
  AttendFunction attend;
  /// [B, Hkv, S, D]: an earlier layer's K and V, as its `share_keys` got them. `qkv` then has only the rows of Q.
  at::Tensor earlier_key;
  at::Tensor earlier_value;
  /// When set, it gets K and V as attention reads them.
  std::function<void(const at::Tensor& key, const at::Tensor& value)> share_keys;
  /// When set, it computes the input, and `input` is its stand-in.
  PendingNorm* pending_norm = nullptr;
  std::optional<LinearWeights> out;  ///< a projection of the context, which its result then replaces
};

FusedAttentionOutputs run_fused_attention(const Checks& check, const FusedAttentionArguments& arguments,
                                          const FusedAttentionFuncOptions& options);

/// Runs the call on the backend that also returns the probabilities and the dropout mask.
FusedAttentionOutputs run_fused_attention_with_weights(const Checks& check, const FusedAttentionArguments& arguments,
                                                       FusedAttentionFuncOptions options);

}  // namespace heddle::autograd
