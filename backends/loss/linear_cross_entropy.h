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
    bool expects_input_gradient = false;   ///< whether forward also computes the sum's gradient for the input
    bool expects_weight_gradient = false;  ///< whether it does for the weight
    int64_t max_chunk_bytes = 0;           ///< a bound on a chunk's logits; 0 is none

    HEDDLE_FIELDS(target, ignore_index, softcap, is_summed, expects_input_gradient, expects_weight_gradient,
                  max_chunk_bytes)
  };

  /// The loss and the gradients have the accumulation type.
  struct Outputs {
    at::Tensor loss;             ///< [N], or its sum
    at::Tensor input_gradient;   ///< of the sum
    at::Tensor weight_gradient;  ///< of the sum, with further rows for the padding of the classes
    at::Tensor rounded_weight;   ///< a float32 weight in the input's type, where backward computes the logits again

    HEDDLE_FIELDS(loss, input_gradient, weight_gradient, rounded_weight)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs.loss.reset(); }
  static auto accumulated(Inputs& inputs) { return std::array{&inputs.weight}; }
  static int64_t workspace_bytes(const Call& call, bool is_backward);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                       const Inputs& addends = {});

  /// A few rows, between the GEMM that gives their logits and those that take the logits' gradient.
  struct Chunk {
    at::Tensor logits;  ///< with further columns where the classes are padded
    at::Tensor target;
    at::Tensor losses;
    bool differentiates = false;  ///< whether the logits' gradient is written over them
    double scale = 1;             ///< multiplies the gradient
    at::Tensor row_scales;        ///< optional; each multiplies its row of the gradient
  };

  static void score_cuda(const Call& call, const Chunk& chunk);
};

}  // namespace heddle::backends
