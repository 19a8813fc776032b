#pragma once

#include <heddle/backends/attention/attention.h>

namespace heddle::backends {

/// An optional LayerNorm, the QKV projection and attention. Q, K and V are views of one GEMM's result, or of two in
/// cross-attention, and attention's backward pass writes dQ, dK and dV straight into the gradients of those.
struct ProjectedAttention : Operation {
  struct Inputs {
    at::Tensor input;  ///< [B, S, E]; in the weight's type unless it is normalized first
    at::Tensor norm_weight;
    at::Tensor norm_bias;
    at::Tensor weight;  ///< [(H + 2 * Hkv) * D, E]
    at::Tensor bias;
    at::Tensor memory;  ///< [B, Sk, E]
    at::Tensor mask;    ///< as in AttentionInputs
    at::Tensor sinks;   ///< likewise

    HEDDLE_FIELDS(input, norm_weight, norm_bias, weight, bias, memory, mask, sinks)
  };

  struct Settings {
    int64_t heads = 0;
    int64_t key_heads = 0;
    double epsilon = 0;
    AttentionSettings attention;

    HEDDLE_FIELDS(heads, key_heads, epsilon, attention)
  };

  struct Outputs {
    at::Tensor context;  ///< [B, S, H * D]
    at::Tensor normed;
    at::Tensor probabilities;  ///< as in AttentionResult
    at::Tensor dropout_mask;   ///< likewise

    // The rest is only for the backward pass.
    at::Tensor row_stats;
    at::Tensor narrow_normed;  ///< `normed` in the weight's type, where that differs
    at::Tensor norm_stats;
    at::Tensor from_input;   ///< [B, S, .]: Q, and without a memory also K and V
    at::Tensor from_memory;  ///< [B, Sk, .]: K and V

    HEDDLE_FIELDS(context, normed, probabilities, dropout_mask, row_stats, narrow_normed, norm_stats, from_input,
                  from_memory)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& call) { return Attention::is_fused(call.attention); }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& inputs, Outputs& outputs);
  static Inputs empty_gradients(const Inputs& wanted, const Outputs& incoming);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
