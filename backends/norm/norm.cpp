#include <ATen/TensorOperators.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <heddle/backends/norm/norm.h>
#include <heddle/cuda/norm/limits.h>

namespace heddle::backends {
namespace {

// Returns the inputs in the accumulation type. LayerNorm measures each row from its first entry, so that a constant row
// has its exact mean and a large offset costs no digits.
Norm::Inputs widened(const Norm::Call& call) {
  const at::ScalarType type = accumulation_type(call.input);
  const at::Tensor weight =
      call.weight.defined() ? call.weight.to(type) : call.input.new_zeros_symint({call.input.sym_size(-1)}, type);
  Norm::Inputs wide{call.input.to(type), weight, call.bias.defined() ? call.bias.to(type) : call.bias};
  if (call.subtracts_mean) wide.input = wide.input - wide.input.detach().slice(-1, 0, 1);
  if (call.weight_offset != 0) wide.weight = wide.weight + call.weight_offset;
  return wide;
}

at::Tensor inverse_rms(const at::Tensor& input, double epsilon) {
  return (input.square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt();
}

// LibTorch's own LayerNorm is faster than the formula, but takes no parameters for each sample.
bool is_plain_layer_norm(const Norm::Inputs& wide, const Norm::Settings& settings) {
  return settings.subtracts_mean && wide.weight.dim() == 1 && (!wide.bias.defined() || wide.bias.dim() == 1);
}

at::Tensor centered(const at::Tensor& rows, const Norm::Settings& settings) {
  return settings.subtracts_mean ? rows - rows.mean(-1, /*keepdim=*/true) : rows;
}

Norm::Inputs differentiate_norm(const Norm::Inputs& wide, const Norm::Settings& settings, const at::Tensor& gradient,
                                const Norm::Inputs& wanted) {
  const at::Tensor input = centered(wide.input, settings);
  const at::Tensor inverse = inverse_rms(input, settings.epsilon);
  const at::Tensor normalized = input * inverse;
  Norm::Inputs gradients;
  if (wanted.input.defined()) {
    const at::Tensor scaled = gradient * wide.weight;
    gradients.input =
        (centered(scaled, settings) - normalized * (scaled * normalized).mean(-1, /*keepdim=*/true)) * inverse;
  }
  if (wanted.weight.defined()) gradients.weight = (gradient * normalized).sum_to_size_symint(wide.weight.sym_sizes());
  if (wanted.bias.defined()) gradients.bias = gradient.sum_to_size_symint(wide.bias.sym_sizes());
  return gradients;
}

}  // namespace

Norm::Outputs Norm::compose(const Call& call) {
  const Inputs wide = widened(call);
  const auto& [input, weight, bias] = wide;
  at::Tensor output;
  if (is_plain_layer_norm(wide, call)) {
    output = std::get<0>(at::native_layer_norm_symint(input, weight.sym_sizes(), weight, bias, call.epsilon));
  } else {
    output = centered(input, call);
    output = output * inverse_rms(output, call.epsilon) * weight;
    if (bias.defined()) output = output + bias;
  }
  Outputs outputs{call.is_only_rounded ? at::Tensor() : output.to(call.input.scalar_type())};
  if (!call.rounded_type) return outputs;
  outputs.rounded_output = output.to(*call.rounded_type);
  if (!call.forms.plain) return outputs;
  const at::Tensor rounded = as_matrix(outputs.rounded_output).detach();
  outputs.float8 = gemm::empty_float8_copies(rounded, gemm::kFloat8, call.forms);
  gemm::quantize(rounded, outputs.float8);
  return outputs;
}

Norm::Inputs Norm::compose_backward(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                    const Inputs& wanted) {
  const Inputs wide = widened(call);
  const at::Tensor gradient = total(incoming).to(wide.input.scalar_type());
  if (!is_plain_layer_norm(wide, call)) return differentiate_norm(wide, call, gradient, wanted);
  const c10::SymIntArrayRef width = wide.weight.sym_sizes();
  const auto [output, mean, inverse_deviation] =
      at::native_layer_norm_symint(wide.input.detach(), width, {}, {}, call.epsilon);
  return std::make_from_tuple<Inputs>(at::native_layer_norm_backward_symint(
      gradient, wide.input, width, mean, inverse_deviation, wide.weight, wide.bias,
      {wanted.input.defined(), wanted.weight.defined(), wanted.bias.defined()}));
}

Norm::Outputs Norm::empty_outputs(const Call& call) {
  const at::Tensor& input = call.input;
  Outputs outputs{call.is_only_rounded ? at::Tensor() : empty_contiguous(input)};
  if (call.rounded_type)
    outputs.rounded_output = (call.forms.floats ? empty_contiguous : stand_in_for)(input, call.rounded_type);
  if (call.forms.plain)
    outputs.float8 = gemm::empty_float8_copies(as_matrix(stand_in_for(input)), gemm::kFloat8, call.forms);
  // A fake tensor hides its device here, so every device gets these.
  outputs.stats = input.new_empty_symint({input.sym_numel() / input.sym_size(-1).max(1), 3}, at::kFloat);
  return outputs;
}

bool Norm::suits_kernels(const Call& call) {
  const at::Tensor& input = call.input;
  return backends::suits_kernels(input) && input.size(-1) <= cuda::norm::kMaxWidth &&
         input.numel() / input.size(-1) <= 1 << 30;
}

at::Tensor Norm::total(const Outputs& incoming) {
  if (!incoming.rounded_output.defined()) return incoming.output;
  return incoming.output.defined() ? incoming.output + incoming.rounded_output : incoming.rounded_output;
}

}  // namespace heddle::backends
