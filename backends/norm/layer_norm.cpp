#include <ATen/TensorOperators.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <heddle/backends/norm/layer_norm.h>

namespace heddle::backends {
namespace {

// Returns the inputs in the accumulation type. Each row is measured from its first entry, so that a constant row has
// its exact mean and a large offset costs no digits.
LayerNorm::Inputs widened(const LayerNorm::Call& call) {
  const at::ScalarType type = accumulation_type(call.input);
  const at::Tensor input = call.input.to(type);
  return {input - input.detach().slice(-1, 0, 1), call.weight.to(type), call.bias.to(type)};
}

}  // namespace

LayerNorm::Outputs LayerNorm::compose(const Call& call) {
  const auto [input, weight, bias] = widened(call);
  const at::Tensor output =
      std::get<0>(at::native_layer_norm_symint(input, weight.sym_sizes(), weight, bias, call.epsilon));
  return {output.to(call.input.scalar_type()), call.narrow_type ? output.to(*call.narrow_type) : at::Tensor()};
}

LayerNorm::Inputs LayerNorm::compose_backward(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                              const Inputs& wanted) {
  const auto [input, weight, bias] = widened(call);
  const auto [output, mean, inverse_deviation] =
      at::native_layer_norm_symint(input.detach(), weight.sym_sizes(), {}, {}, call.epsilon);
  return std::make_from_tuple<Inputs>(at::native_layer_norm_backward_symint(
      total(incoming).to(input.scalar_type()), input, weight.sym_sizes(), mean, inverse_deviation, weight, bias,
      {wanted.input.defined(), wanted.weight.defined(), wanted.bias.defined()}));
}

LayerNorm::Outputs LayerNorm::empty_outputs(const Call& call) {
  const at::Tensor& input = call.input;
  Outputs outputs{empty_contiguous(input)};
  if (call.narrow_type) outputs.narrow_output = empty_contiguous(input, call.narrow_type);
  // A fake tensor hides its device here, so every device gets these.
  outputs.stats = input.new_empty_symint({input.sym_numel() / input.sym_size(-1).max(1), 2}, at::kFloat);
  return outputs;
}

at::Tensor LayerNorm::total(const Outputs& incoming) {
  if (!incoming.narrow_output.defined()) return incoming.output;
  return incoming.output.defined() ? incoming.output + incoming.narrow_output : incoming.narrow_output;
}

}  // namespace heddle::backends
