#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>
#include <heddle/backends/mlp/activation.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/core/support/tensors.h>
#include <heddle/cuda/float8/recipe.h>
#include <heddle/cuda/mlp/activation.h>

namespace heddle::backends::mlp {
namespace {

using cuda::mlp::Function;

at::Tensor function_of(const at::Tensor& x, int64_t function) {
  switch (static_cast<Function>(function)) {
    case Function::kGelu:
      return at::gelu(x);
    case Function::kGeluTanh:
      return at::gelu(x, "tanh");
    case Function::kRelu:
      return x.relu();
    case Function::kSilu:
      return x * x.sigmoid();  // The gradient of at::silu is rounded differently under create_graph.
  }
  C10_THROW_ERROR(ValueError, c10::str("fused_mlp: there is no activation ", function));
}

at::Tensor gradient_through(const at::Tensor& x, int64_t function, const at::Tensor& gradient) {
  const auto which = static_cast<Function>(function);
  if (which == Function::kSilu) return at::silu_backward(gradient, x);
  if (which == Function::kRelu) return at::threshold_backward(gradient, x, 0);
  return at::gelu_backward(gradient, x, which == Function::kGeluTanh ? "tanh" : "none");
}

// As the kernels do, this rounds to 16 bits only once.
at::Tensor rounded_activation(const Settings& settings, const at::Tensor& hidden) {
  return compose(settings, hidden.to(accumulation_type(hidden))).to(hidden.scalar_type());
}

at::Tensor rounded_gradient(const Settings& settings, const at::Tensor& hidden, const at::Tensor& grad_activated) {
  const at::Tensor gradient = grad_activated.to(accumulation_type(hidden));
  const std::vector<at::Tensor> parts = hidden.to(gradient.scalar_type()).chunk(settings.is_gated ? 2 : 1, -1);
  if (!settings.is_gated) return gradient_through(parts[0], settings.function, gradient).to(hidden.scalar_type());
  const at::Tensor of_gate = gradient_through(parts[0], settings.function, gradient * parts[1]);
  return at::cat({of_gate, gradient * function_of(parts[0], settings.function)}, -1).to(hidden.scalar_type());
}

bool suits_activation_kernels(const Settings& settings, const at::Tensor& hidden, bool is_float8) {
  const int64_t width = hidden.size(-1) / (settings.is_gated ? 2 : 1);
  return suits_kernels(hidden) && (!is_float8 || width <= cuda::float8::kMaxRowWidth);
}

}  // namespace

at::Tensor compose(const Settings& settings, const at::Tensor& hidden) {
  if (!settings.is_gated) return function_of(hidden, settings.function);
  const std::vector<at::Tensor> parts = hidden.chunk(2, -1);
  return function_of(parts[0], settings.function) * parts[1];
}

void activate(const Settings& settings, const at::Tensor& hidden, const Activated& activated) {
  if constexpr (kWithCuda) {
    if (suits_activation_kernels(settings, hidden, activated.float8.values.defined())) {
      return activate_cuda(settings, hidden, activated);
    }
  }
  const at::Tensor result = rounded_activation(settings, hidden);
  if (activated.floats.defined()) activated.floats.copy_(result);
  gemm::quantize(as_matrix(result), {activated.float8});
}

void activate_backward(const Settings& settings, const at::Tensor& hidden, const at::Tensor& grad_activated,
                       const Activated& activated, const HiddenGradient& gradient) {
  if constexpr (kWithCuda) {
    if (suits_activation_kernels(settings, hidden, gradient.float8.has_value())) {
      return activate_backward_cuda(settings, hidden, grad_activated, activated, gradient);
    }
  }
  const at::Tensor grad_hidden = rounded_gradient(settings, hidden, grad_activated);
  if (gradient.floats.defined()) gradient.floats.copy_(grad_hidden);
  gemm::quantize(as_matrix(grad_hidden), gradient.float8.value_or(gemm::Float8Copies()), {.row_sum = gradient.row_sum});
  if (!activated.floats.defined() && !activated.float8.values.defined()) return;
  const at::Tensor result = rounded_activation(settings, hidden);
  if (activated.floats.defined()) activated.floats.copy_(result);
  gemm::quantize(as_matrix(result),
                 {.transposed = {activated.float8.values, empty_contiguous(activated.float8.scales)}});
}

}  // namespace heddle::backends::mlp
