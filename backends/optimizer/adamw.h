#pragma once

// AdamW's step on lists of tensors. Float32 parameters on a GPU have kernels of ours, and the rest have ATen's.

#include <ATen/core/Tensor.h>

#include <vector>

namespace heddle::backends::adamw {

/// A parameter and its state, all dense and of one layout.
struct Parameter {
  at::Tensor values;
  at::Tensor gradient;
  at::Tensor average;
  at::Tensor square;
  at::Tensor largest_square;  ///< only under AMSGrad
};

/// These parameters share a device, a type and all their settings.
struct Batch {
  std::vector<Parameter> parameters;
  int64_t step = 0;  ///< counted from 1
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
};

/// What the gradients are multiplied by on their way into the step.
struct Scaling {
  double unscale = 1;
  at::Tensor norm;  ///< Given their norm after that, they are also clipped to `max_norm`.
  double max_norm = 0;
};

/// Returns the joint L2 norm of `unscale` times the dense gradients, on the first one's device.
at::Tensor joint_norm(const std::vector<at::Tensor>& gradients, double unscale = 1);

/// Takes the step, and writes the parameters' narrow copies. The gradients stay as they are.
void update(const Batch& batch, const Scaling& scaling);

at::Tensor sum_squares_cuda(const std::vector<at::Tensor>& gradients, double unscale);
void update_cuda(const Batch& batch, const Scaling& scaling);

}  // namespace heddle::backends::adamw
