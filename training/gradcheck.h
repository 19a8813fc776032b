#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <functional>
#include <string>
#include <vector>

namespace heddle {

struct GradcheckOptions {
  /// How far the central differences move each entry.
  TORCH_ARG(double, eps) = 1e-6;
  /// A derivative passes within `atol + rtol * |numerical|`.
  TORCH_ARG(double, atol) = 1e-7;
  TORCH_ARG(double, rtol) = 1e-5;
};

struct GradcheckResult {
  bool passed = true;
  std::string message;  ///< the first input and output that disagree, and where

  explicit operator bool() const { return passed; }
};

using TensorFunction = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

/// Compares autograd's whole Jacobian with finite differences, for each input that requires a gradient and each float
/// output. It calls `function` twice for each input entry, so the inputs should be small. Every call starts from the
/// same random state, so dropout can be checked.
///
/// Each entry is changed in place and then restored, so `function` may also ignore its argument and use the inputs
/// directly, as a module uses its parameters. The check fails if no output depends on any input.
///
/// Throws c10::ValueError unless some input requires a gradient and all that do are float64.
HEDDLE_API GradcheckResult gradcheck(const TensorFunction& function, const std::vector<at::Tensor>& inputs,
                                     const GradcheckOptions& options = {});

}  // namespace heddle
