#pragma once

#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <heddle/autograd/mlp.h>

namespace heddle::models {

/// Applies an activation function outside an MLP.
inline at::Tensor activate(const at::Tensor& x, Activation function) {
  if (function == Activation::kRelu) return x.relu();
  if (function == Activation::kSilu) return at::silu(x);
  return at::gelu(x, function == Activation::kGeluTanh ? "tanh" : "none");
}

}  // namespace heddle::models
