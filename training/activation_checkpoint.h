#pragma once

#include <heddle/core/api.h>
#include <heddle/training/gradcheck.h>

namespace heddle {

/// Acts as `torch.utils.checkpoint`. Returns `function(inputs)` without saving its activations: the backward pass runs
/// it again, with the same dropout and autocast. Parameters that it uses get their gradients as usual. Any other tensor
/// that requires a gradient must be among `inputs`, or the call throws c10::ValueError.
///
/// `function` is held until the backward pass, so what it refers to must live that long. It has no second derivative.
HEDDLE_API std::vector<at::Tensor> checkpoint_activations(const TensorFunction& function,
                                                          const std::vector<at::Tensor>& inputs);

/// `checkpoint_activations` for a function from one tensor to another.
HEDDLE_API at::Tensor checkpoint_activations(const std::function<at::Tensor(const at::Tensor&)>& function,
                                             const at::Tensor& input);

}  // namespace heddle
