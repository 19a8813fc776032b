#pragma once

#include <heddle/backends/attention/attention.h>
#include <heddle/backends/gemm/projection.h>
#include <heddle/backends/norm/norm.h>
#include <heddle/backends/rotary/rotary.h>

#include <functional>

namespace heddle::backends {

/// An optional norm, the QKV projection, optionally QK-norm and rotary positions, and attention. Q, K and V are views
/// of one GEMM's result, or of two in cross-attention. Attention's backward pass writes dQ, dK and dV straight into the
/// gradients of those, and the rotation's backward pass works on them in place.
struct ProjectedAttention : Operation {
  struct Inputs {
    at::Tensor input;  ///< [B, S, E]; in the GEMMs' type unless it is normalized first
    at::Tensor norm_weight;
    at::Tensor norm_bias;
    Projection::Weights qkv;  ///< the rows of Q, and without a memory those of K and V
    at::Tensor memory;        ///< [B, Sk, Em]
    Projection::Weights kv;   ///< beside a memory, the rows of K and V
    at::Tensor query_norm;    ///< [D]; there are both of these or neither
    at::Tensor key_norm;
    at::Tensor mask;    ///< as in AttentionInputs
    at::Tensor sinks;   ///< likewise
    at::Tensor tables;  ///< likewise

    HEDDLE_FIELDS(input, norm_weight, norm_bias, qkv, memory, kv, query_norm, key_norm, mask, sinks, tables)
  };

  struct Settings {
    int64_t heads = 0;
    int64_t key_heads = 0;
    Norm::Settings norm;
    Projection::Settings of_input;
    Projection::Settings of_memory;
    Rotary::Settings rotary;
    AttentionSettings attention;

    HEDDLE_FIELDS(heads, key_heads, norm, of_input, of_memory, rotary, attention)
  };

  struct Outputs {
    at::Tensor context;        ///< [B, S, H * D]
    at::Tensor probabilities;  ///< as in AttentionResult
    at::Tensor dropout_mask;   ///< likewise
    Norm::Outputs normed;

    // The rest is only for the backward pass.
    at::Tensor row_stats;
    Projection::Outputs from_input;
    Projection::Outputs from_memory;
    at::Tensor normed_query;  ///< Only QK-norm needs its input again. Without it, Q and K are rotated in place.
    at::Tensor normed_key;

    HEDDLE_FIELDS(context, probabilities, dropout_mask, normed, row_stats, from_input, from_memory, normed_query,
                  normed_key)
  };

  static constexpr size_t kVisibleOutputs = 6;  // up to the end of `normed`

  struct Call : Inputs, Settings {
    [[nodiscard]] c10::SymInt head_dim() const {
      return qkv.weight.sym_size(0) / (memory.defined() ? heads : heads + (2 * key_heads));
    }
  };

  /// The same steps as differentiable functions of their own.
  struct Steps {
    Norm::Outputs (*normalize)(const Norm::Call&) = Norm::compose;
    Projection::Outputs (*project)(const Projection::Call&) = Projection::compose;
    Rotary::Outputs (*rotate)(const Rotary::Call&) = Rotary::compose;
    std::function<AttentionResult(const AttentionCall&)> attend = Attention::compose;
  };

  static bool is_fused(const Call& call) { return Attention::is_fused(call.attention); }
  static Outputs compose(const Call& call);
  static Outputs compose(const Call& call, const Steps& steps);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& inputs, Outputs& outputs);
  static Inputs empty_gradients(const Inputs& wanted, const Outputs& incoming);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
