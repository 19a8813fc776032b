#pragma once

// Softmax over the last axis of `scale * input + mask`, in one pass. The result has the input's shape and type, under
// autocast too.
//
// `mask` broadcasts to the input. A bool mask is true where an entry is visible. A float mask is added and gets a
// gradient, and -inf or its type's lowest value hides the entry. A fully masked row gives zeros (-inf from
// `log_softmax`) and zero gradients. Backward reads the output and the dropout mask, not the input.
//
// A call that is wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <optional>
#include <tuple>

namespace heddle {

struct SoftmaxOptions {
  /// Row i of the last two axes sees columns 0 to i.
  TORCH_ARG(bool, is_causal) = false;
  TORCH_ARG(double, scale) = 1.0;
};

HEDDLE_API at::Tensor softmax(const at::Tensor& input, const std::optional<at::Tensor>& mask = {},
                              const SoftmaxOptions& options = {});

HEDDLE_API at::Tensor log_softmax(const at::Tensor& input, const std::optional<at::Tensor>& mask = {},
                                  const SoftmaxOptions& options = {});

/// Returns the output after dropout, the probabilities before it (both differentiable), and the bool dropout mask, true
/// where an entry is not dropped.
HEDDLE_API std::tuple<at::Tensor, at::Tensor, at::Tensor> softmax_dropout(const at::Tensor& input,
                                                                          const std::optional<at::Tensor>& mask,
                                                                          double dropout_p,
                                                                          const SoftmaxOptions& options = {});

}  // namespace heddle
