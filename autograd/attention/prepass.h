#pragma once

// What a pre-pass found in a mask or a layout can ride on the tensor, so that functions, operators and modules need no
// second kind of argument.

#include <ATen/core/Tensor.h>

namespace heddle::autograd {

/// Runs the pre-pass of `flash` on a 4-D mask, or with a `block_size` on a 4-D bool layout.
at::Tensor run_pre_pass(const at::Tensor& tensor, int64_t block_size = 0);

/// An alias of a mask or a bool layout, which carries the pre-pass's findings if its device has any use for them.
at::Tensor with_findings(const at::Tensor& tensor, int64_t block_size = 0);

/// The findings that `given` carries, if they still describe `four_axes`, its 4-D form. Else undefined.
at::Tensor findings_of(const at::Tensor& given, const at::Tensor& four_axes, int64_t block_size = 0);

/// Counts a tensor's changes in place. Inference tensors do not record them.
inline int64_t version_of(const at::Tensor& tensor) { return tensor.is_inference() ? 0 : tensor._version(); }

}  // namespace heddle::autograd
