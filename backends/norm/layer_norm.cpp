#include <ATen/TensorOperators.h>
#include <heddle/backends/norm/layer_norm.h>
#include <heddle/backends/runtime/kernels.h>

namespace heddle::backends::layer_norm {
namespace {

// Measured from its first entry, a constant row has its exact mean, and a large offset costs no digits.
at::Tensor from_origin(const Call& call) {
  const at::Tensor input = call.input.to(call.stats.scalar_type());
  return input - input.slice(1, 0, 1);
}

at::Tensor row_mean(const at::Tensor& values) { return values.mean(1, /*keepdim=*/true); }

}  // namespace

void forward(const Call& call, const at::Tensor& bias, double epsilon, const Result& result) {
  if constexpr (kWithCuda) {
    if (suits_kernels(call.input)) return forward_cuda(call, bias, epsilon, result);
  }
  const at::Tensor values = from_origin(call);
  const at::Tensor offset = call.stats.narrow(1, 0, 1).copy_(row_mean(values));
  const at::Tensor inverse_std =
      call.stats.narrow(1, 1, 1).copy_(row_mean(values.sub_(offset).square()).add_(epsilon).rsqrt_());
  result.output.copy_(values.mul_(inverse_std).mul_(call.weight).add_(bias));
  if (result.narrow_output.defined()) result.narrow_output.copy_(values);
}

void backward(const Call& call, const at::Tensor& grad_output, const Gradients& gradients) {
  if constexpr (kWithCuda) {
    if (suits_kernels(call.input)) return backward_cuda(call, grad_output, gradients);
  }
  const at::Tensor inverse_std = call.stats.narrow(1, 1, 1);
  const at::Tensor normalized = from_origin(call).sub_(call.stats.narrow(1, 0, 1)).mul_(inverse_std);
  const at::Tensor incoming = grad_output.to(normalized.scalar_type());
  if (gradients.parameters.defined()) {
    gradients.parameters[0].copy_((incoming * normalized).sum(0));
    gradients.parameters[1].copy_(incoming.sum(0));
  }
  if (gradients.input.defined()) {
    const at::Tensor weighted = incoming * call.weight;
    gradients.input.copy_((weighted - row_mean(weighted) - normalized * row_mean(weighted * normalized)) * inverse_std);
  }
}

}  // namespace heddle::backends::layer_norm
