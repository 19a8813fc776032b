#pragma once

#include <heddle/backends/linear/linear.h>

namespace heddle::backends {

/// A linear layer, an activation function and another linear layer. The first layer's output is saved for the backward
/// pass. The activation is saved too where it has no gate and a weight needs it, and is otherwise recomputed.
struct Mlp : Operation {
  struct Inputs {
    at::Tensor input;
    Linear::Layer expand;  ///< when gated, the gate projection's rows and then the up projection's
    Linear::Layer contract;

    HEDDLE_FIELDS(input, expand, contract)
  };

  struct Settings {
    int64_t function = 0;  ///< a cuda::mlp::Function
    bool is_gated = false;

    HEDDLE_FIELDS(function, is_gated)
  };

  struct Outputs {
    Linear::Outputs contracted;
    Linear::Outputs expanded;
    at::Tensor activated;

    HEDDLE_FIELDS(contracted, expanded, activated)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& call) { return kWithCuda && suits_kernels(call.input); }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& inputs, Outputs& outputs);
  static auto accumulated(Inputs& inputs) {
    return std::array{&inputs.expand.weight.values, &inputs.contract.weight.values};
  }

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                       const Inputs& addends = {});

 private:
  /// Writes `activated` if it is defined. Given the gradient of that, it also writes `grad_hidden`, and the sum of its
  /// rows if `grad_bias` is defined.
  static void activate_cuda(const Call& call, const at::Tensor& hidden, const at::Tensor& activated,
                            const at::Tensor& grad_activated = {}, const at::Tensor& grad_hidden = {},
                            const at::Tensor& grad_bias = {});
};

}  // namespace heddle::backends
