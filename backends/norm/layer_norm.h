#pragma once

// LayerNorm over the rows of a contiguous [rows, width] matrix: our kernels on a GPU, the same formulas in ATen
// elsewhere and in float64. The caller allocates the results.

#include <ATen/core/Tensor.h>

namespace heddle::backends::layer_norm {

struct Call {
  at::Tensor input;
  at::Tensor weight;  ///< [width], any float type
  at::Tensor stats;   ///< [rows, 2] in the accumulation type: forward's notes for backward
};

struct Result {
  at::Tensor output;
  at::Tensor narrow_output;  ///< optional: a copy in the type that autocast gives the next matrix product
};

/// The results that are wanted.
struct Gradients {
  at::Tensor input;
  at::Tensor parameters;  ///< [2, width] in the accumulation type: the weight's and the bias's
};

void forward(const Call& call, const at::Tensor& bias, double epsilon, const Result& result);
void backward(const Call& call, const at::Tensor& grad_output, const Gradients& gradients);

void forward_cuda(const Call& call, const at::Tensor& bias, double epsilon, const Result& result);
void backward_cuda(const Call& call, const at::Tensor& grad_output, const Gradients& gradients);

}  // namespace heddle::backends::layer_norm
