#pragma once

#include <heddle/backends/attention/attention.h>
#include <heddle/backends/rotary/rotary.h>

namespace heddle::backends {

/// Attention on packed Q, K and V, after an optional QK-norm. The backward pass writes dQ, dK and dV straight into one
/// packed gradient, and differentiates QK-norm there in place.
struct QkvAttention : Operation {
  struct Inputs {
    at::Tensor qkv;         ///< [B, S, (H + 2 * Hkv) * D], or Q alone when `kv` is set
    at::Tensor kv;          ///< [B, Sk, 2 * Hkv * D], in cross-attention
    at::Tensor query_norm;  ///< [D]: QK-norm's weight for Q
    at::Tensor key_norm;    ///< [D]; defined exactly when `query_norm` is
    at::Tensor mask;        ///< `mask`, `sinks` and `tables` are as in AttentionInputs.
    at::Tensor sinks;
    at::Tensor tables;

    HEDDLE_FIELDS(qkv, kv, query_norm, key_norm, mask, sinks, tables)
  };

  struct Settings {
    int64_t heads = 0;
    int64_t key_heads = 0;
    Rotary::Settings qk_norm;  ///< QK-norm, and the rotation that follows it in the same pass
    AttentionSettings attention;

    HEDDLE_FIELDS(heads, key_heads, qk_norm, attention)
  };

  struct Outputs {
    at::Tensor context;        ///< [B, S, H * D]
    at::Tensor probabilities;  ///< `probabilities`, `dropout_mask` and `row_stats` are as in AttentionResult.
    at::Tensor dropout_mask;
    at::Tensor row_stats;
    at::Tensor normed_query;  ///< Q after QK-norm, for the backward pass
    at::Tensor normed_key;

    HEDDLE_FIELDS(context, probabilities, dropout_mask, row_stats, normed_query, normed_key)
  };

  struct Call : Inputs, Settings {
    /// Returns Q, K and V as [B, heads, S, D] views of `qkv` and `kv`, or of their gradients.
    [[nodiscard]] AttentionInputs heads_of(const at::Tensor& of_input, const at::Tensor& of_memory) const;
  };

  static bool is_fused(const Call& call) { return Attention::is_fused(call.attention); }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
