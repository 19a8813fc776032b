#pragma once

#include <heddle/backends/linear/linear.h>
#include <heddle/backends/mlp/activation.h>

namespace heddle::backends {

/// A linear layer, an activation function and another linear layer. The first layer's output is saved for the backward
/// pass. The activation is saved too where it has no gate and a weight needs it, and is otherwise recomputed.
/// Either both layers are in FP8 or neither is. `contract` then has a scale for each token, since pretrained models
/// have their largest outliers there.
struct Mlp : Operation {
  struct Inputs {
    at::Tensor input;
    Linear::Layer expand;  ///< when gated, the gate projection's rows and then the up projection's
    Linear::Layer contract;

    HEDDLE_FIELDS(input, expand, contract)
  };

  using Settings = mlp::Settings;

  struct Outputs {
    Linear::Outputs contracted;
    Linear::Outputs expanded;
    at::Tensor activated;

    HEDDLE_FIELDS(contracted, expanded, activated)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& inputs, Outputs& outputs);
  static auto accumulated(Inputs& inputs) {
    return std::array{&inputs.expand.weight.values, &inputs.contract.weight.values};
  }
  static auto gradient_needs(const Call& call) { return call.contract.gradient_needs(); }

  /// Returns the most bytes of temporaries that a pass holds at once on a GPU.
  static int64_t workspace_bytes(const Call& call, bool is_backward);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                       const Inputs& addends = {});
};

}  // namespace heddle::backends
