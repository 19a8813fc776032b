#pragma once

#include <heddle/backends/norm/norm.h>

namespace heddle::backends {

/// Adds an update to a residual stream, after dropout and a gate, and normalizes the sum. The backward pass saves only
/// that sum, and the update if there is a gate.
struct ResidualNorm : GpuOperation<ResidualNorm> {
  struct Inputs {
    Norm::Inputs norm;  ///< the norm's weights, and the residual stream as its input
    at::Tensor update;  ///< in `rounded_type` if that is set; else the stream's type, or 16 bits for a float32 one
    at::Tensor gate;    ///< optional, and shaped as the norm's weight

    HEDDLE_FIELDS(norm, update, gate)
  };

  struct Settings {
    Norm::Settings of_norm;
    double dropout_p = 0;
    at::Tensor dropout_seed;  ///< undefined without dropout
    bool normalizes = true;   ///< false where a call with a gate asks for the sum alone

    HEDDLE_FIELDS(of_norm, dropout_p, dropout_seed, normalizes)
  };

  struct Outputs {
    at::Tensor sum;
    Norm::Outputs normed;

    HEDDLE_FIELDS(sum, normed)
  };

  struct Call : Inputs, Settings {};

  /// Returns the sum alone, in differentiable ATen.
  static at::Tensor add(const Call& call);
  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static Outputs empty_outputs(const Call& call);
  static Inputs empty_gradients(Inputs wanted, const Outputs& incoming);
  static void forget_unread(Inputs& inputs, Outputs& outputs);

  static bool suits_kernels(const Call& call) { return Norm::suits_kernels({call.norm}); }
  /// Without an update, these kernels are also Norm's.
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
