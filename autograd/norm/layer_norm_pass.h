#pragma once

// backends/norm/layer_norm.h through the dispatcher.

#include <heddle/backends/norm/layer_norm.h>

namespace heddle::autograd {

void layer_norm_forward(const backends::layer_norm::Call& call, const at::Tensor& bias, double epsilon,
                        const backends::layer_norm::Result& result);

void layer_norm_backward(const backends::layer_norm::Call& call, const at::Tensor& grad_output,
                         const backends::layer_norm::Gradients& gradients);

}  // namespace heddle::autograd
