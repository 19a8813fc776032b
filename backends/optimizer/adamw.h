#pragma once

// AdamW's step on lists of tensors. Float32 parameters on a GPU have kernels of ours, and the rest have ATen's.

#include <ATen/core/Tensor.h>

#include <vector>

namespace heddle::backends::adamw {

/// A parameter and its state, all dense and of one layout.
struct Parameter {
  at::Tensor values;
  at::Tensor gradient;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor max_exp_avg_sq;  ///< only under AMSGrad
};

/// Parameters that share a device, a type and all their settings.
struct Group {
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
  at::Tensor norm;  ///< optional: the unscaled gradients' norm, by which they are also clipped to `max_norm`
  double max_norm = 0;
};

/// Returns the joint L2 norm of `unscale` times the dense gradients, on the first one's device.
at::Tensor joint_norm(const std::vector<at::Tensor>& gradients, double unscale = 1);

/// Takes the step. The gradients stay as they are.
void update(const Group& group, const Scaling& scaling);

at::Tensor sum_squares_cuda(const std::vector<at::Tensor>& gradients, double unscale);
void update_cuda(const Group& group, const Scaling& scaling);

}  // namespace heddle::backends::adamw
