#pragma once

#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// An output layer and its cross-entropy, a chunk of rows at a time. The gradients of a sum are known up to a factor,
/// so its forward pass computes them while it has the logits. For a loss by row, backward computes the logits again.
struct LinearCrossEntropy : Operation {
  struct Inputs {
    at::Tensor input;   ///< [N, E]
    at::Tensor weight;  ///< [V, E], in the input's type or in float32

    HEDDLE_FIELDS(input, weight)
  };

  struct Settings {
    at::Tensor target;  ///< int64 [N]
    c10::SymInt ignore_index = 0;
    double softcap = 0;
    bool is_summed = false;
    bool expects_input_gradient = false;  ///< These two ask forward for the slopes.
    bool expects_weight_gradient = false;

    HEDDLE_FIELDS(target, ignore_index, softcap, is_summed, expects_input_gradient, expects_weight_gradient)
  };

  /// All have the accumulation type.
  struct Outputs {
    at::Tensor loss;          ///< [N], or its sum
    at::Tensor input_slope;   ///< the sum's gradient
    at::Tensor weight_slope;  ///< likewise, with further rows for the padding of the classes

    HEDDLE_FIELDS(loss, input_slope, weight_slope)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs.loss.reset(); }

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);

  /// A few rows, between the GEMM that gives their logits and those that take the logits' gradient.
  struct Chunk {
    at::Tensor logits;  ///< It may have further columns, for padding.
    at::Tensor target;
    at::Tensor losses;
    bool differentiates = false;  ///< Then the gradient takes the logits' place.
    double scale = 1;             ///< multiplies the gradient
    at::Tensor row_scales;        ///< These do too, and are optional.
  };

  static void score_cuda(const Call& call, const Chunk& chunk);
};

}  // namespace heddle::backends
