#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/gemm/narrow_copy.h>
#include <heddle/backends/gemm/projection.h>

namespace heddle::backends {
namespace {

at::Tensor as_matrix(const at::Tensor& tokens) {
  return tokens.defined() ? with_rank(tokens, 2).flatten(0, -2) : tokens;
}

at::Tensor adapter_input(const Projection::Call& call) {
  return call.keeps.defined() ? call.input * call.keeps : call.input;
}

}  // namespace

Projection::Outputs Projection::compose(const Call& call) {
  Weights weights = call.linear;
  for_each_field(weights, [&](at::Tensor& tensor) {
    if (tensor.defined()) tensor = tensor.to(call.input.scalar_type());
  });
  const auto& [weight, bias, down, up] = weights;
  const at::Tensor output = at::linear(call.input, weight, bias);
  return {down.defined() ? output + at::linear(at::linear(adapter_input(call), down), up) : output};
}

Projection::Outputs Projection::empty_outputs(const Call& call) {
  const auto product_with = [&](const at::Tensor& weight) {
    if (!weight.defined()) return weight;
    std::vector<c10::SymInt> sizes = call.input.sym_sizes().vec();
    sizes.back() = weight.sym_size(0);
    return call.input.new_empty_symint(sizes);
  };
  return {product_with(call.linear.weight), product_with(call.linear.down)};
}

// In both passes LoRA's product comes first. The large GEMM then adds it in its epilogue, where reading it is free.
void Projection::forward(const Call& call, const Outputs& outputs, const at::Tensor& gelu) {
  const auto& [weight, bias, down, up] = call.linear;
  const auto narrow = [&](const at::Tensor& tensor) { return gemm::narrowed(tensor, call.input.scalar_type()); };
  const at::Tensor output = as_matrix(outputs.output);
  gemm::Epilogue epilogue{.bias = narrow(bias), .gelu = as_matrix(gelu)};
  if (down.defined()) {
    gemm::multiply(as_matrix(adapter_input(call)), narrow(down).t(), as_matrix(outputs.low_rank));
    gemm::multiply(as_matrix(outputs.low_rank), narrow(up).t(), output);
    epilogue.addend = output;
  }
  gemm::multiply(as_matrix(call.input), narrow(weight).t(), output, epilogue);
}

void Projection::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                          const at::Tensor& addend) {
  const auto& [weight, bias, down, up] = call.linear;
  const auto narrow = [&](const at::Tensor& tensor) { return gemm::narrowed(tensor, call.input.scalar_type()); };
  const Weights& wanted = gradients.linear;
  const at::Tensor gradient = as_matrix(incoming.output).contiguous();
  if (wanted.bias.defined()) gemm::sum_rows(gradient, wanted.bias);
  if (wanted.weight.defined()) gemm::multiply(gradient.t(), as_matrix(call.input), wanted.weight);
  if (wanted.up.defined()) gemm::multiply(gradient.t(), as_matrix(outputs.low_rank), wanted.up);
  at::Tensor grad_low_rank;
  if (down.defined() && (wanted.down.defined() || gradients.input.defined())) {
    grad_low_rank = gradient.new_empty({gradient.size(0), down.size(0)});
    gemm::multiply(gradient, narrow(up), grad_low_rank);
  }
  if (wanted.down.defined()) gemm::multiply(grad_low_rank.t(), as_matrix(adapter_input(call)), wanted.down);
  if (!gradients.input.defined()) return;

  const at::Tensor grad_input = as_matrix(gradients.input);
  gemm::Epilogue epilogue{.addend = as_matrix(addend)};
  if (down.defined()) {
    gemm::multiply(grad_low_rank, narrow(down), grad_input, call.keeps.defined() ? gemm::Epilogue() : epilogue);
    if (call.keeps.defined()) grad_input.mul_(as_matrix(call.keeps));
    if (call.keeps.defined() && addend.defined()) grad_input.add_(epilogue.addend);
    epilogue.addend = grad_input;
  }
  gemm::multiply(gradient, narrow(weight), grad_input, epilogue);
}

}  // namespace heddle::backends
