#pragma once

// The prepass of `flash` makes a mask's summary or a layout's block lists. Its result can ride on the tensor, so that
// functions, operators and modules need no second kind of argument.

#include <ATen/core/Tensor.h>

namespace heddle::autograd {

/// Runs the prepass on a 4-D mask, or with a `block_size` on a 4-D bool layout.
at::Tensor run_prepass(const at::Tensor& tensor, int64_t block_size = 0);

/// Returns an alias of a mask or a bool layout, which carries the prepass's result if its device has any use for it.
at::Tensor with_prepass_result(const at::Tensor& tensor, int64_t block_size = 0);

/// Returns the result that `given` carries, ready for the current stream, if it still describes `four_axes`, the 4-D
/// form of `given`. Otherwise it returns an undefined tensor.
at::Tensor prepass_result_of(const at::Tensor& given, const at::Tensor& four_axes, int64_t block_size = 0);

/// Returns a number that changes when the tensor is changed in place. An inference tensor does not record its changes,
/// so it gets a new number from every call.
int64_t version_of(const at::Tensor& tensor);

}  // namespace heddle::autograd
