#pragma once

// The activation functions and their derivatives. Each function is x times a weight between 0 and 1.

#include <heddle/cuda/mlp/activation.h>
#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda::mlp {

struct Weight {
  float value;
  float derivative;
};

/// Returns sigmoid(u), given u and its derivative.
HEDDLE_DEVICE Weight sigmoid_of(float u, float derivative) {
  const float value = __fdividef(1, 1 + fast_exp(-u));
  return {value, value * (1 - value) * derivative};
}

template <Function kFunction>
HEDDLE_DEVICE Weight weight_of(float x) {
  [[maybe_unused]] constexpr float kHalfSqrt2 = 0.70710678F;
  [[maybe_unused]] constexpr float kInverseSqrt2Pi = 0.39894228F;
  [[maybe_unused]] constexpr float kCubic = 0.044715F;
  if constexpr (kFunction == Function::kGelu) {
    return {0.5F * (1 + erff(x * kHalfSqrt2)), kInverseSqrt2Pi * fast_exp(-0.5F * x * x)};
  } else if constexpr (kFunction == Function::kGeluTanh) {  // (1 + tanh(u)) / 2 is sigmoid(2 u).
    return sigmoid_of(4 * kInverseSqrt2Pi * x * (1 + (kCubic * x * x)),
                      4 * kInverseSqrt2Pi * (1 + (3 * kCubic * x * x)));
  } else if constexpr (kFunction == Function::kRelu) {
    return {x > 0 ? 1.F : 0.F, 0};
  } else {
    return sigmoid_of(x, 1);
  }
}

/// A vector of `f(x) * up`, and of the gradients of `x` and `up`. Without a gate, `up` counts as 1.
template <int kSize>
struct Activated {
  Vector<float, kSize> output;
  Vector<float, kSize> grad_x;
  Vector<float, kSize> grad_up;
};

template <Function kFunction, int kSize>
HEDDLE_DEVICE Activated<kSize> activated_by(bool is_gated, const Vector<float, kSize>& x,
                                            const Vector<float, kSize>& up, const Vector<float, kSize>& gradient) {
  Activated<kSize> result;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const Weight weight = weight_of<kFunction>(x.values[i]);
    const float factor = is_gated ? up.values[i] : 1;
    result.output.values[i] = x.values[i] * weight.value * factor;
    result.grad_x.values[i] = gradient.values[i] * factor * (weight.value + (x.values[i] * weight.derivative));
    result.grad_up.values[i] = gradient.values[i] * x.values[i] * weight.value;
  }
  return result;
}

/// `gradient` is the output's.
template <int kSize>
HEDDLE_DEVICE Activated<kSize> activated(Function function, bool is_gated, const Vector<float, kSize>& x,
                                         const Vector<float, kSize>& up, const Vector<float, kSize>& gradient) {
  if (function == Function::kSilu) return activated_by<Function::kSilu>(is_gated, x, up, gradient);
  if (function == Function::kGeluTanh) return activated_by<Function::kGeluTanh>(is_gated, x, up, gradient);
  if (function == Function::kGelu) return activated_by<Function::kGelu>(is_gated, x, up, gradient);
  return activated_by<Function::kRelu>(is_gated, x, up, gradient);
}

}  // namespace heddle::cuda::mlp
