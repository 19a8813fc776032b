#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <cstdint>

namespace heddle {

enum class Reduction : uint8_t { kMean, kSum, kNone };

struct LinearCrossEntropyFuncOptions {
  /// Rows with this target have no loss, and do not count in the mean.
  TORCH_ARG(int64_t, ignore_index) = -100;
  /// How the rows' losses are combined. A mean over no targets is 0.
  TORCH_ARG(Reduction, reduction) = Reduction::kMean;
  /// Logits become `softcap * tanh(logit / softcap)`. 0 is off.
  TORCH_ARG(double, softcap) = 0;
};

/// Returns `cross_entropy(linear(input, weight), target)` for `input` [..., E], `weight` [V, E] and integer `target`
/// [...], in at least float32. It materializes the logits of only one chunk of rows at a time. The projection follows
/// autocast. A call that is wrong throws c10::ValueError.
HEDDLE_API at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                                           const LinearCrossEntropyFuncOptions& options = {});

}  // namespace heddle
