#pragma once

// Softmax over the last axis of a 4-D tensor: our kernels on a GPU, the same formulas in ATen elsewhere and in float64.
// The caller allocates the results, contiguous.

#include <ATen/core/Tensor.h>

namespace heddle::backends::softmax {

struct Settings {
  bool causal = false;
  bool log = false;
  double scale = 1.0;
  double dropout_p = 0.0;
};

struct Call : Settings {
  at::Tensor input;  ///< of the results' type, or float32
  at::Tensor mask;   ///< optional, 4-D
  at::Tensor dropout_seed;
};

/// `dropped` and `keeps` are defined exactly when there is dropout.
struct Result {
  at::Tensor output;
  at::Tensor dropped;
  at::Tensor keeps;
};

/// What is not defined is zero, or not wanted.
struct Gradients {
  at::Tensor output;   ///< incoming
  at::Tensor dropped;  ///< incoming
  at::Tensor input;    ///< always wanted; of the output's type
  at::Tensor mask;
};

void forward(const Call& call, const Result& result);

/// Reads the result's `output` and `keeps`.
void backward(const Settings& settings, const Result& result, const Gradients& gradients);

/// The gradient of the scaled and masked input, in the accumulation type and differentiable.
at::Tensor score_gradient(const Settings& settings, const Result& result, const Gradients& gradients);

/// Whether the kernels take an output of this size and type.
bool suits_cuda(const at::Tensor& output);
void forward_cuda(const Call& call, const Result& result);
void backward_cuda(const Settings& settings, const Result& result, const at::Tensor& incoming,
                   const at::Tensor& grad_input);

}  // namespace heddle::backends::softmax
