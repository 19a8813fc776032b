#pragma once

// The forms in which masks pass between the public functions and the backends.

#include <ATen/core/Tensor.h>

namespace heddle::autograd {

/// A mask for [batch..., heads, rows, columns] as one for those batch axes merged into one. Axes along which it only
/// repeats are cut to size 1, unless it needs a gradient for each entry.
at::Tensor four_axis_mask(const at::Tensor& mask, c10::SymIntArrayRef batch_sizes);

/// `four_axis_mask` for a layout, which keeps all of its rows and columns.
at::Tensor four_axis_layout(const at::Tensor& layout, c10::SymIntArrayRef batch_sizes);

/// Returns `drawn_mask`, or without dropout a mask that keeps all of the probabilities and takes no memory.
at::Tensor dropout_mask_or_ones(const at::Tensor& drawn_mask, const at::Tensor& probabilities);

}  // namespace heddle::autograd
