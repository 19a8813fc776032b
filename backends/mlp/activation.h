#pragma once

// The activation between an MLP's two linear layers. Its kernels also write the FP8 operands of the GEMMs around it,
// which saves a pass over the widest tensors of a step. All tensors are contiguous.

#include <heddle/backends/gemm/float8.h>

namespace heddle::backends::mlp {

struct Settings {
  int64_t function = 0;  ///< a cuda::mlp::Function
  bool is_gated = false;

  HEDDLE_FIELDS(function, is_gated)
};

/// Where the activation goes. Each form is optional in the backward pass, which computes it again.
struct Activated {
  at::Tensor floats;  ///< Without FP8 it may replace its own gradient.
  /// With a scale for each row. The backward pass reads the scales, and writes the values transposed.
  gemm::Float8Matrix float8;
};

/// Where the gradient of the activation's input goes.
struct HiddenGradient {
  at::Tensor floats;  ///< optional with FP8, unless a gated gradient's rows are summed
  std::optional<gemm::Float8Copies> float8;
  at::Tensor row_sum;  ///< optional: the first bias's gradient
};

/// Returns the activation of `hidden`, the first layer's output, in differentiable ATen.
at::Tensor compose(const Settings& settings, const at::Tensor& hidden);

void activate(const Settings& settings, const at::Tensor& hidden, const Activated& activated);
void activate_backward(const Settings& settings, const at::Tensor& hidden, const at::Tensor& grad_activated,
                       const Activated& activated, const HiddenGradient& gradient);

void activate_cuda(const Settings& settings, const at::Tensor& hidden, const Activated& activated);
void activate_backward_cuda(const Settings& settings, const at::Tensor& hidden, const at::Tensor& grad_activated,
                            const Activated& activated, const HiddenGradient& gradient);

}  // namespace heddle::backends::mlp
