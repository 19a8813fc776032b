#pragma once

// Q, K and V as tensors of their own, for the calls that the fused attention node does not take.

#include <heddle/autograd/attention/fused.h>
#include <heddle/backends/attention/qkv_attention.h>

namespace heddle::autograd {

bool needs_separate_heads(const FusedAttentionArguments& arguments, const FusedAttentionFuncOptions& options);

/// Splits the projection of a checked call, and returns the heads as attention reads them: normalized and rotated, and
/// with an earlier layer's K and V where the arguments have those.
backends::QkvHeads separate_heads(const Checks& check, const backends::QkvAttention::Call& call,
                                  const FusedAttentionArguments& arguments, const FusedAttentionFuncOptions& options);

}  // namespace heddle::autograd
