#pragma once

// Checks a call of the fused attention, and turns it into the calls of its autograd nodes.

#include <heddle/autograd/attention/fused.h>
#include <heddle/backends/attention/qkv_attention.h>
#include <heddle/backends/attention/qkv_projection.h>

namespace heddle::autograd {

/// The checked calls of the nodes. Attention's gets its `qkv` and `kv` once the projections have run.
struct FusedCalls {
  backends::QkvProjection::Call projection;
  backends::Linear::Inputs of_memory;
  backends::QkvAttention::Call attention;
  c10::SymInt head_dim = 0;

  [[nodiscard]] bool has_memory() const { return of_memory.input.defined(); }
};

FusedCalls checked_calls(const Checks& check, const FusedAttentionArguments& arguments,
                         const FusedAttentionFuncOptions& options);

/// Returns [B, S, E], from that or from [B * S, E]. Packed sequences are one batch entry.
at::Tensor as_batch(const Checks& check, const at::Tensor& input, const at::Tensor& mask,
                    const FusedAttentionFuncOptions& options);

/// Checks attention on heads, or on their stand-ins.
AttentionCall checked_attention(const Checks& check, const backends::QkvHeads& heads, const at::Tensor& mask,
                                const FusedAttentionFuncOptions& options);

}  // namespace heddle::autograd
