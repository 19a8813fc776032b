#pragma once

#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// Scale, mask, softmax and dropout over the last axis.
struct Softmax : GpuOperation<Softmax> {
  struct Inputs {
    at::Tensor input;  ///< of the outputs' type, or float32
    at::Tensor mask;   ///< optional; it is 4-D, with the input's batch axes merged into one

    HEDDLE_FIELDS(input, mask)
  };

  struct Settings {
    bool causal = false;
    bool log = false;
    double scale = 1.0;
    double dropout_p = 0.0;
    at::Tensor dropout_seed;

    HEDDLE_FIELDS(causal, log, scale, dropout_p, dropout_seed)
  };

  /// The outputs are contiguous. The last two are defined exactly when there is dropout.
  struct Outputs {
    at::Tensor output;
    at::Tensor dropped;
    at::Tensor dropout_mask;

    HEDDLE_FIELDS(output, dropped, dropout_mask)
  };

  struct Call : Inputs, Settings {};

  static Outputs compose(const Call& call);
  static Inputs compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& wanted);

  static Outputs empty_outputs(const Call& call);
  /// Backward reads the output and the dropout mask. Of the inputs it needs only the sizes.
  static void forget_unread(Inputs& inputs, Outputs& outputs);

  static bool suits_kernels(const Call& call);
  static void forward_cuda(const Call& call, const Outputs& outputs);
  static void backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);

 private:
  /// Views a tensor of any rank as [batch, heads, rows, columns].
  static at::Tensor four_axes(const at::Tensor& tensor) { return with_rank(tensor, 4).flatten(0, -4); }
  /// Returns the gradient of the output before dropout, from both ways in which a loss may read it.
  static at::Tensor total(const Call& call, const Outputs& outputs, const Outputs& incoming);
};

}  // namespace heddle::backends
