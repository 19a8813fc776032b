#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/norm/residual_norm.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/norm/launch.h>

namespace heddle::backends {
namespace {

at::Tensor dense(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

/// A call's inputs as the kernels read them: contiguous, with both parameters in the input's type or in float32.
struct NormOperands {
  /// `rows` stands in the input's place.
  NormOperands(const ResidualNorm::Call& given, const at::Tensor& rows) : call(given), input(rows.contiguous()) {
    const at::ScalarType type = input.scalar_type();
    const auto& [unused, gains, bias] = call.norm;
    const bool match = gains.scalar_type() == type && (!bias.defined() || bias.scalar_type() == type);
    weight = gains.to(match ? type : at::kFloat).contiguous();
  }

  /// The kernels pair a float32 input with any 16-bit type, and a 16-bit one only with its own.
  [[nodiscard]] bool pairs_with(const at::Tensor& rounded) const {
    return rounded.defined() && (input.scalar_type() == at::kFloat || rounded.scalar_type() == input.scalar_type());
  }

  [[nodiscard]] cuda::norm::Problem problem(const at::Tensor& stats, const at::Tensor& rounded) const {
    return {.rows = static_cast<int>(stats.size(0)),
            .width = static_cast<int>(input.size(-1)),
            .type = element_type(input),
            .rounded_type = element_type(call.update.defined() ? call.update
                                         : rounded.defined()   ? rounded
                                                               : input),
            .parameter_type = element_type(weight),
            .subtracts_mean = call.of_norm.subtracts_mean,
            .weight_offset = static_cast<float>(call.of_norm.weight_offset),
            .input = address_of(input),
            .weight = address_of(weight),
            .stats = address_of<cuda::norm::RowStats>(stats),
            .seed = address_of<int64_t>(call.dropout_seed),
            .threshold = cuda::dropout::Threshold::for_rate(call.dropout_p),
            .keep_scale = static_cast<float>(cuda::dropout::keep_scale(call.dropout_p))};
  }

  const ResidualNorm::Call& call;
  at::Tensor input;
  at::Tensor weight;
};

}  // namespace

void ResidualNorm::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.norm.input);
  const NormOperands operands(call, call.norm.input);
  const auto& [output, rounded_output, stats] = outputs.normed;
  const at::Tensor update = dense(call.update);
  const at::Tensor bias =
      call.norm.bias.defined() ? dense(call.norm.bias.to(operands.weight.scalar_type())) : at::Tensor();
  const at::Tensor rounded = operands.pairs_with(rounded_output) ? rounded_output : at::Tensor();
  const at::Tensor wide = rounded.defined() || output.defined() ? output : empty_contiguous(operands.input);
  cuda::norm::ForwardParams params{operands.problem(stats, rounded)};
  params.update = address_of(update);
  params.bias = address_of(bias);
  params.epsilon = static_cast<float>(call.of_norm.epsilon);
  params.sum = address_of(outputs.sum);
  params.output = address_of(wide);
  params.rounded_output = address_of(rounded);
  cuda::norm::forward(params, scope.stream());
  if (rounded_output.defined() && !rounded.defined()) rounded_output.copy_(wide);
}

void ResidualNorm::backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& gradients) {
  const LaunchScope scope(outputs.sum);
  const NormOperands operands(call, outputs.sum);
  const at::ScalarType type = operands.input.scalar_type();
  const at::Tensor wide = dense(incoming.normed.output);
  at::Tensor rounded = dense(incoming.normed.rounded_output);
  if (rounded.defined() && !operands.pairs_with(rounded)) rounded = rounded.to(type);
  const at::Tensor grad_sum = dense(incoming.sum);
  const at::Tensor& stats = outputs.normed.stats;
  cuda::norm::BackwardParams params{operands.problem(stats, rounded)};
  const auto parts_of = [&](const at::Tensor& gradient) {
    return gradient.defined() ? stats.new_empty({cuda::norm::backward_blocks(params), params.width}) : gradient;
  };
  const at::Tensor weight_sums = parts_of(gradients.norm.weight);
  const at::Tensor bias_sums = parts_of(gradients.norm.bias);
  params.grad_output = address_of(wide);
  params.grad_rounded_output = address_of(rounded);
  params.grad_sum = address_of(grad_sum);
  params.grad_input = address_of(gradients.norm.input);
  params.grad_update = address_of(gradients.update);
  params.weight_sums = address_of<float>(weight_sums);
  params.bias_sums = address_of<float>(bias_sums);
  cuda::norm::backward(params, scope.stream());
  if (weight_sums.defined()) gemm::sum_rows(weight_sums, gradients.norm.weight);
  if (bias_sums.defined()) gemm::sum_rows(bias_sums, gradients.norm.bias);
}

void Norm::forward_cuda(const Call& call, const Outputs& outputs) {
  ResidualNorm::forward_cuda({{call}, {call}}, {{}, outputs});
}

void Norm::backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients) {
  ResidualNorm::backward_cuda({{call}, {call}}, {call.input, outputs}, {{}, incoming}, {gradients});
}

}  // namespace heddle::backends
