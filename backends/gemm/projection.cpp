#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/gemm/projection.h>

namespace heddle::backends {
namespace {

at::Tensor as_matrix(const at::Tensor& tokens) { return with_rank(tokens, 2).flatten(0, -2); }

at::Tensor adapter_input(const Projection::Call& call) {
  return call.keeps.defined() ? call.input * call.keeps : call.input;
}

void write_product(const at::Tensor& left, const at::Tensor& right, at::Tensor product) {
  at::mm_out(product, left, right);
}

}  // namespace

Projection::Outputs Projection::compose(const Call& call) {
  const auto& [weight, bias, down, up] = call.linear;
  const at::Tensor output = at::linear(call.input, weight, bias);
  return {down.defined() ? output + at::linear(at::linear(adapter_input(call), down), up) : output};
}

Projection::Outputs Projection::empty_outputs(const Call& call) {
  const auto product_with = [&](const at::Tensor& weight) {
    if (!weight.defined()) return weight;
    std::vector<c10::SymInt> sizes = call.input.sym_sizes().vec();
    sizes.back() = weight.sym_size(0);
    return weight.new_empty_symint(sizes);
  };
  return {product_with(call.linear.weight), product_with(call.linear.down)};
}

void Projection::forward(const Call& call, const Outputs& outputs) {
  const auto& [weight, bias, down, up] = call.linear;
  at::Tensor output = as_matrix(outputs.output);
  // LibTorch runs addmm with a vector bias as one cuBLASLt call, with the bias in the epilogue.
  bias.defined() ? at::addmm_out(output, bias, as_matrix(call.input), weight.t())
                 : at::mm_out(output, as_matrix(call.input), weight.t());
  if (!down.defined()) return;
  write_product(as_matrix(adapter_input(call)), down.t(), as_matrix(outputs.low_rank));
  output.addmm_(as_matrix(outputs.low_rank), up.t());
}

void Projection::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                          const at::Tensor& addend) {
  const auto& [weight, bias, down, up] = call.linear;
  const at::Tensor gradient = as_matrix(incoming.output).contiguous();
  if (gradients.linear.weight.defined()) write_product(gradient.t(), as_matrix(call.input), gradients.linear.weight);
  if (gradients.linear.bias.defined()) gemm::sum_rows(gradient, gradients.linear.bias);
  if (gradients.linear.up.defined()) write_product(gradient.t(), as_matrix(outputs.low_rank), gradients.linear.up);
  const at::Tensor grad_low_rank = down.defined() ? gradient.mm(up) : at::Tensor();
  if (gradients.linear.down.defined()) {
    write_product(grad_low_rank.t(), as_matrix(adapter_input(call)), gradients.linear.down);
  }
  if (!gradients.input.defined()) return;

  const at::Tensor grad_input = as_matrix(gradients.input);
  addend.defined() ? gemm::add_product(as_matrix(addend), gradient, weight, grad_input)
                   : write_product(gradient, weight, grad_input);
  if (call.keeps.defined()) {
    grad_input.addcmul_(grad_low_rank.mm(down), as_matrix(call.keeps));
  } else if (down.defined()) {
    gemm::add_product(grad_input, grad_low_rank, down, grad_input);
  }
}

}  // namespace heddle::backends
