#pragma once

#include <heddle/backends/linear/linear.h>
#include <heddle/backends/norm/norm.h>
#include <heddle/backends/rotary/rotary.h>

namespace heddle::backends {

/// What comes before attention: an optional norm, the linear layer that gives packed Q, K and V, and optionally rotary
/// positions. The rotation's backward pass reads no activation, so Q and K are rotated in place.
struct QkvProjection : Operation {
  struct Inputs {
    at::Tensor input;  ///< [B, S, E]; in the GEMM's type unless it is normalized first
    at::Tensor norm_weight;
    at::Tensor norm_bias;
    Linear::Layer layer;  ///< the rows of Q, K and V, or in cross-attention those of Q alone

    HEDDLE_FIELDS(input, norm_weight, norm_bias, layer)
  };

  struct Settings {
    int64_t heads = 0;
    int64_t key_heads = 0;
    Norm::Settings norm;
    Rotary::Settings rotary;

    HEDDLE_FIELDS(heads, key_heads, norm, rotary)
  };

  struct Outputs {
    Linear::Outputs projected;
    Norm::Outputs normed;

    HEDDLE_FIELDS(projected, normed)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& inputs, Outputs& outputs);
  static Inputs empty_gradients(const Inputs& wanted, const Outputs& incoming);
  static auto accumulated(Inputs& inputs) { return std::array{&inputs.layer.weight.values}; }
  static auto gradient_needs(const Call& call) {
    return call.rotary.cos.defined() ? std::nullopt : call.layer.gradient_needs();
  }

  static void forward(const Call& call, const Outputs& outputs);
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                       const Inputs& addends = {});
};

}  // namespace heddle::backends
