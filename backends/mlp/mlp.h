#pragma once

#include <heddle/backends/gemm/projection.h>

namespace heddle::backends {

/// A projection, an activation function and another projection. The first projection's output is kept. So is the
/// activation where it has no gate, and a weight needs it; otherwise backward computes it again.
struct Mlp : Operation {
  struct Inputs {
    at::Tensor input;
    Projection::Weights expand;  ///< when gated, the gate's rows and then as many others
    Projection::Weights contract;

    HEDDLE_FIELDS(input, expand, contract)
  };

  struct Settings {
    int64_t function = 0;  ///< a cuda::mlp::Function
    bool is_gated = false;
    at::Tensor expand_keeps;  ///< as in Projection
    at::Tensor contract_keeps;

    HEDDLE_FIELDS(function, is_gated, expand_keeps, contract_keeps)
  };

  struct Outputs {
    Projection::Outputs contracted;
    Projection::Outputs expanded;
    at::Tensor activated;

    HEDDLE_FIELDS(contracted, expanded, activated)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& call) { return kWithCuda && suits_kernels(call.input); }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& inputs, Outputs& outputs);

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients);

 private:
  /// Writes `activated` if it is defined. Given the gradient of that, it also writes `grad_hidden`, and the sum of its
  /// rows if `grad_bias` is defined.
  static void activate_cuda(const Call& call, const at::Tensor& hidden, const at::Tensor& activated,
                            const at::Tensor& grad_activated = {}, const at::Tensor& grad_hidden = {},
                            const at::Tensor& grad_bias = {});
};

}  // namespace heddle::backends
