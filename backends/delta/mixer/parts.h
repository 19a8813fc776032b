#pragma once

// The three operations around the delta rule in a DeltaMixer. Each takes the tokens of all sequences end to end, as the
// rows of its tensors. Parameters and gates are contiguous, and in the accumulation type. The backward kernels always
// write the activations' gradients, which are laid out as the activations are.

#include <heddle/backends/gemm/float8.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// SiLU of a depthwise convolution over each token and those before it in its own sequence.
struct CausalConvolution : GpuOperation<CausalConvolution> {
  struct Inputs {
    at::Tensor input;   ///< [tokens, C], with dense rows
    at::Tensor weight;  ///< [C, 1, taps], as nn::Conv1d holds it

    HEDDLE_FIELDS(input, weight)
  };

  struct Settings {
    int64_t length = 0;     ///< of each sequence, unless there are `cu_seqlens`
    at::Tensor cu_seqlens;  ///< int32, contiguous
  };

  struct Outputs {
    at::Tensor output;  ///< [tokens, C], contiguous

    HEDDLE_FIELDS(output)
  };

  struct Call : Inputs, Settings {};

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static bool suits_kernels(const Call& call);
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

/// beta = sigmoid(b), and log_decay = -exp(a_log) softplus(a + dt_bias).
struct DeltaGates : GpuOperation<DeltaGates> {
  struct Inputs {
    at::Tensor input;    ///< [tokens, 2 * H], contiguous: b, and then a
    at::Tensor a_log;    ///< [H]
    at::Tensor dt_bias;  ///< [H]

    HEDDLE_FIELDS(input, a_log, dt_bias)
  };

  struct Outputs {
    at::Tensor log_decay;  ///< [tokens, H]
    at::Tensor beta;       ///< [tokens, H]

    HEDDLE_FIELDS(log_decay, beta)
  };

  using Call = Inputs;

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static bool suits_kernels(const Call& call);
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
};

/// RMSNorm of each head, times SiLU of its gate.
struct GatedNorm : GpuOperation<GatedNorm> {
  struct Inputs {
    at::Tensor input;   ///< [tokens, H * D], contiguous
    at::Tensor gate;    ///< [tokens, H * D], with dense rows
    at::Tensor weight;  ///< [D]

    HEDDLE_FIELDS(input, gate, weight)
  };

  struct Outputs {
    at::Tensor output;  ///< as `input`

    HEDDLE_FIELDS(output)
  };

  struct Call : Inputs {
    double epsilon = 0;
  };

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static bool suits_kernels(const Call& call);
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);
  /// Writes the output's FP8 copies, and `output` unless it is a stand-in. Returns false, and writes nothing, if the
  /// kernel cannot take the call.
  static bool forward_to_float8_cuda(const Call& call, const at::Tensor& output, const gemm::Float8Copies& copies);
};

}  // namespace heddle::backends
