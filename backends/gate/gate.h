#pragma once

#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// Attention's output gate (Qiu et al., 2025): `input * sigmoid(gate)`.
struct Gate : GpuOperation<Gate> {
  struct Inputs {
    at::Tensor input;  ///< [B, H, S, D]
    at::Tensor gate;   ///< of the input's shape and type

    HEDDLE_FIELDS(input, gate)
  };

  using Settings = NoSettings;

  struct Outputs {
    at::Tensor output;  ///< [B, H, S, D], laid out in memory as [B, S, H, D]

    HEDDLE_FIELDS(output)
  };

  struct Call : Inputs, Settings {};

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs = {}; }

  static bool suits_kernels(const Call& call) { return backends::suits_kernels(call.input); }
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
  /// Writes the output's FP8 copies, and its merged heads [B, S, H * D] unless those are a stand-in. Returns false, and
  /// writes nothing, if the kernel cannot take the call.
  static bool forward_to_float8_cuda(const Call& call, const at::Tensor& merged, const gemm::Float8Copies& copies);
};

}  // namespace heddle::backends
