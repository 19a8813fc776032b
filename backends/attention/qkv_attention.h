#pragma once

#include <heddle/backends/attention/attention.h>
#include <heddle/backends/attention/qkv_layout.h>
#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/rotary/rotary.h>

namespace heddle::backends {

/// Attention on packed Q, K and V, between an optional QK-norm and an optional output gate. The backward pass writes
/// dQ, dK, dV and the gate's gradient straight into one packed gradient, and differentiates QK-norm there in place.
struct QkvAttention : Operation {
  struct Inputs {
    at::Tensor qkv;         ///< [B, S, channels] as `packing` says, without K and V when `kv` is set
    at::Tensor kv;          ///< [B, Sk, 2 * Hkv * D], in cross-attention
    at::Tensor query_norm;  ///< [D]: QK-norm's weight for Q
    at::Tensor key_norm;    ///< [D]; defined exactly when `query_norm` is
    at::Tensor mask;        ///< `mask`, `sinks` and `tables` are as in AttentionInputs.
    at::Tensor sinks;
    at::Tensor tables;

    HEDDLE_FIELDS(qkv, kv, query_norm, key_norm, mask, sinks, tables)
  };

  struct Settings {
    QkvLayout packing;
    Rotary::Settings qk_norm;  ///< QK-norm and the rotation, which are one pass; either may be off
    AttentionSettings attention;
    gemm::Forms forms;  ///< of a gated `context`, which without floats may be a stand-in

    HEDDLE_FIELDS(packing, qk_norm, attention, forms)
  };

  struct Outputs {
    at::Tensor context;        ///< [B, S, H * D]
    at::Tensor probabilities;  ///< `probabilities`, `dropout_mask` and `row_stats` are as in AttentionResult.
    at::Tensor dropout_mask;
    at::Tensor row_stats;
    at::Tensor normed_query;  ///< Q after `qk_norm`, for the backward pass
    at::Tensor normed_key;
    at::Tensor ungated;         ///< the context before the gate, likewise
    gemm::Float8Copies float8;  ///< of `context`, as [B * S, H * D]

    HEDDLE_FIELDS(context, probabilities, dropout_mask, row_stats, normed_query, normed_key, ungated, float8)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& call) { return Attention::is_fused(call.attention); }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& inputs, Outputs& outputs);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
