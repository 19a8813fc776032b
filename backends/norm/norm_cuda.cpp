#include <heddle/backends/norm/norm.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/norm/launch.h>

namespace heddle::backends {
namespace {

/// A call's inputs as the kernels read them: contiguous, with both parameters in the input's type or in float32.
struct NormOperands {
  explicit NormOperands(const Norm::Call& call) : settings(call), input(call.input.contiguous()) {
    const at::ScalarType type = input.scalar_type();
    const bool match = call.weight.scalar_type() == type && (!call.bias.defined() || call.bias.scalar_type() == type);
    weight = call.weight.to(match ? type : at::kFloat).contiguous();
  }

  /// The kernels pair a float32 input with any narrow type, and a 16-bit one only with its own.
  [[nodiscard]] bool pairs_with(const at::Tensor& narrow) const {
    return narrow.defined() && (input.scalar_type() == at::kFloat || narrow.scalar_type() == input.scalar_type());
  }

  [[nodiscard]] cuda::norm::Problem problem(const at::Tensor& stats, const at::Tensor& narrow) const {
    return {.rows = stats.size(0),
            .width = input.size(-1),
            .type = element_type(input),
            .narrow_type = element_type(narrow),
            .parameter_type = element_type(weight),
            .subtracts_mean = settings.subtracts_mean,
            .weight_offset = static_cast<float>(settings.weight_offset),
            .input = address_of(input),
            .weight = address_of(weight),
            .stats = address_of<float>(stats)};
  }

  const Norm::Settings& settings;
  at::Tensor input;
  at::Tensor weight;
};

}  // namespace

void Norm::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.input);
  const NormOperands operands(call);
  const at::Tensor bias = call.bias.defined() ? call.bias.to(operands.weight.scalar_type()).contiguous() : call.bias;
  const bool writes_narrow = operands.pairs_with(outputs.narrow_output);
  const at::Tensor wide = writes_narrow || outputs.output.defined() ? outputs.output : empty_contiguous(call.input);
  cuda::norm::ForwardParams params{operands.problem(outputs.stats, writes_narrow ? outputs.narrow_output : call.input)};
  params.bias = address_of(bias);
  params.epsilon = static_cast<float>(call.epsilon);
  params.output = address_of(wide);
  params.narrow_output = writes_narrow ? address_of(outputs.narrow_output) : nullptr;
  cuda::norm::forward(params, scope.stream());
  if (outputs.narrow_output.defined() && !writes_narrow) outputs.narrow_output.copy_(wide);
}

void Norm::backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients) {
  const LaunchScope scope(call.input);
  const NormOperands operands(call);
  at::Tensor grad_output = total(incoming);
  grad_output =
      (operands.pairs_with(grad_output) ? grad_output : grad_output.to(call.input.scalar_type())).contiguous();
  cuda::norm::BackwardParams params{operands.problem(outputs.stats, grad_output)};
  at::Tensor partial_sums;
  if (gradients.weight.defined() || gradients.bias.defined()) {
    partial_sums = outputs.stats.new_empty({cuda::norm::backward_blocks(params.rows), 2, params.width});
  }
  params.grad_output = address_of(grad_output);
  params.grad_input = address_of(gradients.input);
  params.partial_sums = address_of<float>(partial_sums);
  cuda::norm::backward(params, scope.stream());
  if (!partial_sums.defined()) return;
  const at::Tensor sums = partial_sums.sum(0);
  if (gradients.weight.defined()) gradients.weight.copy_(sums[0]);
  if (gradients.bias.defined()) gradients.bias.copy_(sums[1]);
}

}  // namespace heddle::backends
