#pragma once

#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// All that a Gated DeltaNet layer does between its projections: the causal convolution of Q, K and V, the gates, the
/// delta rule and the gated norm. The parts read strided views of each other's results, and the backward pass writes
/// one packed gradient, so nothing is copied between them.
struct DeltaMixer : Operation {
  /// The four parameters are in the accumulation type.
  struct Inputs {
    at::Tensor qkvz;         ///< [B, S, C + Hv * Dv]: the C channels of Q, K and V, and then the norm's gate
    at::Tensor ba;           ///< [B, S, 2 * Hv]: the inputs of beta, and then those of the decay
    at::Tensor convolution;  ///< [C, 1, taps]
    at::Tensor a_log;        ///< [Hv]
    at::Tensor dt_bias;      ///< [Hv]
    at::Tensor norm;         ///< [Dv]

    HEDDLE_FIELDS(qkvz, ba, convolution, a_log, dt_bias, norm)
  };

  struct Settings {
    int64_t key_heads = 0;
    double epsilon = 0;     ///< the norm's
    at::Tensor cu_seqlens;  ///< int32, contiguous; B is then 1
    gemm::Forms forms;      ///< of `output`, which without floats may be a stand-in

    HEDDLE_FIELDS(key_heads, epsilon, cu_seqlens, forms)
  };

  /// All are contiguous, and all but the output serve the backward pass.
  struct Outputs {
    at::Tensor output;          ///< [B, S, Hv * Dv]
    at::Tensor convolved;       ///< [B, S, C]
    at::Tensor log_decay;       ///< [B, S, Hv]
    at::Tensor beta;            ///< [B, S, Hv]
    at::Tensor context;         ///< [B, S, Hv * Dv]: the delta rule's output
    at::Tensor records;         ///< the delta rule's
    gemm::Float8Copies float8;  ///< of `output`, as [B * S, Hv * Dv]

    HEDDLE_FIELDS(output, convolved, log_decay, beta, context, records, float8)
  };

  struct Call : Inputs, Settings {};

  /// What decoding carries from one call to the next.
  struct Carry {
    at::Tensor tail;   ///< [B, taps - 1, C]: the convolution's latest inputs
    at::Tensor state;  ///< [B, Hv, Dk, Dv], in the accumulation type
  };

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) {
    outputs.output.reset();
    outputs.float8 = {};
  }
  static int64_t workspace_bytes(const Call& call, bool is_backward);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);

  /// Returns the carry of sequences that have no tokens yet.
  static Carry first_carry(const Call& call);
  /// Returns the output of tokens that follow the carry's, and updates the carry in place. With `real`, int64 [B], only
  /// that many leading tokens of each sequence enter it, and the others must be finite. There is no gradient.
  static at::Tensor extend(const Call& call, const Carry& carry, const at::Tensor& real);
};

}  // namespace heddle::backends
