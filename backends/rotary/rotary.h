#pragma once

#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// QK-norm and then rotary positions, for the queries or the keys. Either may be off. The output may take the
/// input's place where there is no norm, and the input's gradient may always take the place of the output's.
struct Rotary : GpuOperation<Rotary> {
  struct Inputs {
    at::Tensor input;   ///< [B, H, S, D]
    at::Tensor weight;  ///< RMSNorm's, [D] of any float type

    HEDDLE_FIELDS(input, weight)
  };

  struct Settings {
    at::Tensor cos;  ///< [B or 1, 1, S, pairs], contiguous, in the accumulation type
    at::Tensor sin;
    bool interleaved = false;
    double epsilon = 0;
    double weight_offset = 0;

    HEDDLE_FIELDS(cos, sin, interleaved, epsilon, weight_offset)
  };

  struct Outputs {
    at::Tensor output;  ///< [B, H, S, D], laid out in memory as [B, S, H, D]

    HEDDLE_FIELDS(output)
  };

  struct Call : Inputs, Settings {
    [[nodiscard]] bool is_needed() const { return weight.defined() || cos.defined(); }
  };

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs = {}; }

  static bool suits_kernels(const Call& call);
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

}  // namespace heddle::backends
