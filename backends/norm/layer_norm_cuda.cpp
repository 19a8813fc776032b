#include <ATen/ops/sum.h>
#include <heddle/backends/norm/layer_norm.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/norm/launch.h>

namespace heddle::backends::layer_norm {
namespace {

namespace kernels = cuda::norm;

// The kernels read parameters in the input's type or in float32.
at::Tensor readable_weight(const Call& call) {
  return (call.weight.scalar_type() == call.input.scalar_type() ? call.weight : call.weight.to(at::kFloat))
      .contiguous();
}

// They pair a float32 input with any narrow type, and a 16-bit one only with its own.
bool pairs_with(const Call& call, const at::Tensor& narrow) {
  return narrow.defined() &&
         (call.input.scalar_type() == at::kFloat || narrow.scalar_type() == call.input.scalar_type());
}

kernels::Problem problem_of(const Call& call, const at::Tensor& weight, const at::Tensor& narrow) {
  return {.rows = call.input.size(0),
          .width = call.input.size(1),
          .type = element_type(call.input),
          .narrow_type = element_type(narrow),
          .parameter_type = element_type(weight),
          .input = address_of(call.input),
          .weight = address_of(weight),
          .stats = address_of<float>(call.stats)};
}

}  // namespace

void forward_cuda(const Call& call, const at::Tensor& bias, double epsilon, const Result& result) {
  const LaunchScope scope(call.input);
  const at::Tensor weight =
      bias.scalar_type() == call.weight.scalar_type() ? readable_weight(call) : call.weight.to(at::kFloat).contiguous();
  const at::Tensor matching_bias = bias.to(weight.scalar_type()).contiguous();
  const bool writes_both = pairs_with(call, result.narrow_output);
  kernels::ForwardParams params{problem_of(call, weight, writes_both ? result.narrow_output : call.input)};
  params.bias = address_of(matching_bias);
  params.epsilon = static_cast<float>(epsilon);
  params.output = address_of(result.output);
  params.narrow_output = writes_both ? address_of(result.narrow_output) : nullptr;
  kernels::forward(params, scope.stream());
  if (result.narrow_output.defined() && !writes_both) result.narrow_output.copy_(result.output);
}

void backward_cuda(const Call& call, const at::Tensor& grad_output, const Gradients& gradients) {
  const LaunchScope scope(call.input);
  const at::Tensor weight = readable_weight(call);
  const at::Tensor incoming =
      (pairs_with(call, grad_output) ? grad_output : grad_output.to(call.input.scalar_type())).contiguous();
  kernels::BackwardParams params{problem_of(call, weight, incoming)};
  at::Tensor partial_sums;
  if (gradients.parameters.defined()) {
    partial_sums = call.stats.new_empty({kernels::backward_blocks(params.rows), 2, params.width});
  }
  params.grad_output = address_of(incoming);
  params.grad_input = address_of(gradients.input);
  params.partial_sums = address_of<float>(partial_sums);
  kernels::backward(params, scope.stream());
  if (at::Tensor sums = gradients.parameters; sums.defined()) at::sum_out(sums, partial_sums, 0);
}

}  // namespace heddle::backends::layer_norm
