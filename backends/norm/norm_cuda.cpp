#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/linear/float8_gradient.h>
#include <heddle/backends/norm/residual_norm.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/norm/launch.h>

#include <algorithm>

namespace heddle::backends {
namespace {

at::Tensor dense(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

// Sums the blocks' parts of a parameter's gradient, over the samples too if they share the parameter.
void sum_parts(const at::Tensor& parts, const at::Tensor& gradient) {
  if (!parts.defined()) return;
  gradient.dim() == 1 ? gemm::sum_rows(parts, gradient)
                      : gemm::sum_rows(parts.view({-1, gradient.numel()}), gradient.view(-1));
}

// Returns how many samples have parameters of their own, or 0 if the call is one for the kernels without any.
int64_t count_samples(const ResidualNorm::Call& call) {
  int64_t samples = call.gate.defined() ? 1 : 0;
  for (const at::Tensor* parameter : {&call.norm.weight, &call.norm.bias, &call.gate}) {
    if (parameter->defined() && parameter->dim() > 1) samples = std::max(samples, parameter->size(0));
  }
  return samples;
}

/// A call's inputs as the kernels read them: contiguous, with all parameters in the input's type or in float32.
struct NormOperands {
  /// `rows` stands in the input's place.
  NormOperands(const ResidualNorm::Call& given, const at::Tensor& rows)
      : call(given), input(rows.contiguous()), samples(count_samples(given)) {
    const auto matches = [&](const at::Tensor& tensor) {
      return !tensor.defined() || tensor.scalar_type() == input.scalar_type();
    };
    if (samples == 0 && matches(call.norm.weight) && matches(call.norm.bias)) parameter_type = input.scalar_type();
    weight = readable(call.norm.weight);
    gate = readable(call.gate);
  }

  [[nodiscard]] at::Tensor readable(const at::Tensor& parameter) const {
    if (!parameter.defined()) return parameter;
    const at::Tensor typed = parameter.to(parameter_type);
    return (samples > 0 ? typed.reshape({-1, input.size(-1)}).expand({samples, -1}) : typed).contiguous();
  }

  /// The kernels pair a float32 input with any 16-bit type, and a 16-bit one only with its own.
  [[nodiscard]] bool pairs_with(const at::Tensor& rounded) const {
    return rounded.defined() && (input.scalar_type() == at::kFloat || rounded.scalar_type() == input.scalar_type());
  }

  [[nodiscard]] cuda::norm::Problem problem(const at::Tensor& stats, const at::Tensor& rounded) const {
    return {.rows = static_cast<int>(input.numel() / input.size(-1)),
            .width = static_cast<int>(input.size(-1)),
            .type = element_type(input),
            .rounded_type = element_type(call.update.defined() ? call.update
                                         : rounded.defined()   ? rounded
                                                               : input),
            .parameter_type = parameter_type == at::kFloat ? cuda::ElementType::kFloat32 : element_type(input),
            .subtracts_mean = call.of_norm.subtracts_mean,
            .weight_offset = static_cast<float>(call.of_norm.weight_offset),
            .input = address_of(input),
            .weight = address_of(weight),
            .stats = address_of<cuda::norm::RowStats>(stats),
            .samples = static_cast<int>(samples),
            .gate = address_of<float>(gate),
            .seed = address_of<int64_t>(call.dropout_seed),
            .threshold = cuda::dropout::Threshold::for_rate(call.dropout_p),
            .keep_scale = static_cast<float>(cuda::dropout::keep_scale(call.dropout_p))};
  }

  const ResidualNorm::Call& call;
  at::Tensor input;
  int64_t samples;
  at::ScalarType parameter_type = at::kFloat;
  at::Tensor weight;
  at::Tensor gate;
};

// Returns false, and writes nothing, if the call asks for FP8 but that kernel cannot take its input.
bool launch_norm_forward(const ResidualNorm::Call& call, const ResidualNorm::Outputs& outputs) {
  const LaunchScope scope(call.norm.input);
  const NormOperands operands(call, call.norm.input);
  const auto& [output, rounded_output, stats, float8] = outputs.normed;
  const at::Tensor update = dense(call.update);
  const at::Tensor bias = operands.readable(call.norm.bias);
  const at::Tensor rounded = operands.pairs_with(rounded_output) ? rounded_output : at::Tensor();
  const at::Tensor wide =
      rounded_output.defined() && !rounded.defined() && !output.defined() ? empty_contiguous(operands.input) : output;
  cuda::norm::ForwardParams params{operands.problem(stats, rounded)};
  params.update = address_of(update);
  params.bias = address_of(bias);
  params.epsilon = static_cast<float>(call.of_norm.epsilon);
  params.sum = address_of(outputs.sum);
  params.output = address_of(wide);
  params.rounded_output = call.of_norm.forms.floats ? address_of(rounded) : nullptr;
  if (call.of_norm.forms.plain) {
    return rounded.defined() && gemm::suits_float8_kernels(as_matrix(rounded)) &&
           cuda::norm::forward_to_float8(params, gemm::Float8Launch(as_matrix(rounded), float8).copies, scope.stream());
  }
  cuda::norm::forward(params, scope.stream());
  if (rounded_output.defined() && !rounded.defined()) rounded_output.copy_(wide);
  return true;
}

// Also writes the update's gradient in FP8 if that is requested, or without an update the input's.
void launch_norm_backward(cuda::norm::BackwardParams params, const ResidualNorm::Call& call,
                          const ResidualNorm::Inputs& gradients, cudaStream_t stream) {
  const at::Tensor& gradient = call.update.defined() ? gradients.update : gradients.norm.input;
  Float8Gradient* const float8 = Float8Gradient::of(gradient);
  if (float8 == nullptr || !cuda::norm::suits_float8(params, float8->needs.row_sum))
    return cuda::norm::backward(params, stream);
  float8->accept(gradient, cuda::norm::backward_blocks(params));
  if (!float8->needs.floats) (call.update.defined() ? params.grad_update : params.grad_input) = nullptr;
  gemm::Float8Launch launch(as_matrix(gradient), {float8->plain});
  launch.copies.partial_sums = address_of<float>(float8->partial_sums);
  cuda::norm::backward_to_float8(params, launch.copies, stream);
}

}  // namespace

void ResidualNorm::forward_cuda(const Call& call, const Outputs& outputs) {
  if (launch_norm_forward(call, outputs)) return;
  Call in_floats = call;
  in_floats.of_norm.forms = {};
  Outputs floats = outputs;
  gemm::write_and_quantize(outputs.normed.rounded_output, outputs.normed.float8, [&](const at::Tensor& rounded) {
    floats.normed.rounded_output = rounded;
    launch_norm_forward(in_floats, floats);
  });
}

void ResidualNorm::backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                 const Inputs& gradients) {
  const at::Tensor grad_sum = dense(incoming.sum);
  const NormOperands operands(call, call.normalizes ? outputs.sum : grad_sum);
  const LaunchScope scope(operands.input);
  const at::ScalarType type = operands.input.scalar_type();
  const at::Tensor wide = dense(incoming.normed.output);
  at::Tensor rounded = dense(incoming.normed.rounded_output);
  if (rounded.defined() && !operands.pairs_with(rounded)) rounded = rounded.to(type);
  const at::Tensor update = gradients.gate.defined() ? dense(call.update) : at::Tensor();
  cuda::norm::BackwardParams params{operands.problem(outputs.normed.stats, rounded)};
  const auto parts_of = [&](const at::Tensor& gradient) {
    return gradient.defined() ? gradient.new_empty({cuda::norm::backward_blocks(params), params.width}, at::kFloat)
                              : gradient;
  };
  const at::Tensor weight_sums = parts_of(gradients.norm.weight);
  const at::Tensor bias_sums = parts_of(gradients.norm.bias);
  const at::Tensor gate_sums = parts_of(gradients.gate);
  if (!call.normalizes) params.input = nullptr;
  params.update = address_of(update);
  params.grad_output = address_of(wide);
  params.grad_rounded_output = address_of(rounded);
  params.grad_sum = address_of(grad_sum);
  params.grad_input = address_of(gradients.norm.input);
  params.grad_update = address_of(gradients.update);
  params.weight_sums = address_of<float>(weight_sums);
  params.bias_sums = address_of<float>(bias_sums);
  params.gate_sums = address_of<float>(gate_sums);
  launch_norm_backward(params, call, gradients, scope.stream());
  sum_parts(weight_sums, gradients.norm.weight);
  sum_parts(bias_sums, gradients.norm.bias);
  sum_parts(gate_sums, gradients.gate);
}

void Norm::forward_cuda(const Call& call, const Outputs& outputs) {
  ResidualNorm::forward_cuda({{call}, {call}}, {{}, outputs});
}

void Norm::backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients) {
  ResidualNorm::backward_cuda({{call}, {call}}, {call.input, outputs}, {{}, incoming}, {gradients});
}

}  // namespace heddle::backends
