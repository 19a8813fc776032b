#pragma once

// How a mask's summary reaches the `flash` backend.

#include <ATen/core/Tensor.h>

namespace heddle::autograd {

/// Cuts the axes along which a mask only repeats to size 1, unless it needs a gradient for each entry.
at::Tensor without_repeats(at::Tensor mask);

/// Runs the pre-pass on a 4-D mask.
at::Tensor summarize(const at::Tensor& mask);

/// The summary that `given` carries from a PreparedMask, if it still describes `mask`, its 4-D form. Else undefined.
at::Tensor prepared_summary(const at::Tensor& given, const at::Tensor& mask);

}  // namespace heddle::autograd
