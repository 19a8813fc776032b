#pragma once

// A float32 weight may carry a copy in 16 bits, which the optimizer writes, so that no forward pass has to cast it. The
// weight's version counter tells whether the copy is current.

#include <ATen/core/Tensor.h>

namespace heddle::backends::gemm {

/// Gives a weight a copy of this type. With the weight's own type, it takes the copy away.
void keep_narrow_copy(const at::Tensor& weight, at::ScalarType type);

/// Returns a weight's copy, current or not, or an undefined tensor. Whoever writes it calls `mark_copy_current`.
at::Tensor narrow_copy_of(const at::Tensor& weight);
void mark_copy_current(const at::Tensor& weight);

/// Writes a weight's copy, if it has one that is out of date.
void refresh_narrow_copy(const at::Tensor& weight);

/// Returns a weight's copy if that is current and has this type, or else an undefined tensor.
at::Tensor current_copy_of(const at::Tensor& weight, at::ScalarType type);

/// Returns a weight in this type, from its copy if it can. An undefined tensor stays undefined.
at::Tensor narrowed(const at::Tensor& weight, at::ScalarType type);

}  // namespace heddle::backends::gemm
