#pragma once

#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// A linear layer, with LoRA's update beside it: `input @ weight^T + bias + (input * keeps) @ down^T @ up^T`. The fused
/// attention and the MLP are made of these.
struct Projection : Operation {
  /// Each has the input's type, or is a float32 master weight and gets its gradient unrounded. The last three are
  /// optional.
  struct Weights {
    at::Tensor weight;  ///< [N, E]
    at::Tensor bias;
    at::Tensor down;  ///< [R, E]
    at::Tensor up;    ///< [N, R], with every scale in it

    HEDDLE_FIELDS(weight, bias, down, up)

    [[nodiscard]] bool has_any() const { return weight.defined() || bias.defined() || down.defined() || up.defined(); }
  };

  struct Inputs {
    at::Tensor input;  ///< [..., E]
    Weights linear;

    HEDDLE_FIELDS(input, linear)
  };

  struct Settings {
    at::Tensor keeps;  ///< bool like the input, and optional: the mask of LoRA's dropout

    HEDDLE_FIELDS(keeps)
  };

  struct Outputs {
    at::Tensor output;    ///< [..., N], contiguous
    at::Tensor low_rank;  ///< [..., R], for the backward pass

    HEDDLE_FIELDS(output, low_rank)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs.output.reset(); }

  /// `gelu` is as in the GEMM's epilogue, and excludes LoRA.
  static void forward(const Call& call, const Outputs& outputs, const at::Tensor& gelu = {});
  /// An `addend` joins the input's gradient in the GEMM's epilogue, and gives that gradient its type.
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                       const at::Tensor& addend = {});
};

}  // namespace heddle::backends
