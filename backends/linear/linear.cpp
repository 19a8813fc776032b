#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/linear/linear.h>

namespace heddle::backends {
namespace {

at::Tensor as_matrix(const at::Tensor& tokens) {
  return tokens.defined() ? with_rank(tokens, 2).flatten(0, -2) : tokens;
}

at::Tensor in_input_type(const Linear::Call& call, const at::Tensor& tensor) {
  return tensor.defined() ? tensor.to(call.input.scalar_type()) : tensor;
}

at::Tensor adapter_input(const Linear::Call& call) {
  return call.layer.dropout_mask.defined() ? call.input * call.layer.dropout_mask : call.input;
}

/// A layer's matrices as its GEMMs read them.
struct LinearOperands {
  LinearOperands(const Linear::Layer& layer, const Linear::Outputs& outputs)
      : weight(outputs.rounded_weight.defined() ? outputs.rounded_weight : layer.weight),
        lora_a(outputs.rounded_lora_a.defined() ? outputs.rounded_lora_a : layer.lora_a),
        lora_b(outputs.rounded_lora_b.defined() ? outputs.rounded_lora_b : layer.lora_b) {}

  gemm::Operand weight;
  gemm::Operand lora_a;
  gemm::Operand lora_b;
};

}  // namespace

Linear::Outputs Linear::compose(const Call& call) {
  const Layer& layer = call.layer;
  const at::Tensor output =
      at::linear(call.input, layer.weight.to(call.input.scalar_type()), in_input_type(call, layer.bias));
  if (!layer.lora_a.defined()) return {output};
  const at::Tensor low_rank = at::linear(adapter_input(call), in_input_type(call, layer.lora_a));
  return {output + at::linear(low_rank, in_input_type(call, layer.lora_b))};
}

Linear::Outputs Linear::empty_outputs(const Call& call) {
  const Layer& layer = call.layer;
  const at::ScalarType type = call.input.scalar_type();
  const auto tokens_of = [&](const c10::SymInt& width) {
    std::vector<c10::SymInt> sizes = call.input.sym_sizes().vec();
    sizes.back() = width;
    return call.input.new_empty_symint(sizes);
  };
  const auto rounded = [&](const at::Tensor& master) {
    return master.defined() && master.scalar_type() != type ? empty_contiguous(master, type) : at::Tensor();
  };
  return {tokens_of(layer.out_features()), layer.lora_a.defined() ? tokens_of(layer.lora_a.sym_size(0)) : at::Tensor(),
          layer.weight.is_quantized() ? at::Tensor() : rounded(layer.weight.values), rounded(layer.lora_a),
          rounded(layer.lora_b)};
}

// In both passes LoRA's product comes first. The large GEMM then adds it in its epilogue, where reading it is free.
void Linear::forward(const Call& call, const Outputs& outputs, const at::Tensor& gelu) {
  const Layer& layer = call.layer;
  if (outputs.rounded_weight.defined()) outputs.rounded_weight.copy_(layer.weight.values);
  if (outputs.rounded_lora_a.defined()) outputs.rounded_lora_a.copy_(layer.lora_a);
  if (outputs.rounded_lora_b.defined()) outputs.rounded_lora_b.copy_(layer.lora_b);
  const LinearOperands operands(layer, outputs);
  const at::Tensor output = as_matrix(outputs.output);
  gemm::Epilogue epilogue{.bias = in_input_type(call, layer.bias), .gelu = as_matrix(gelu)};
  if (layer.lora_a.defined()) {
    gemm::multiply(as_matrix(adapter_input(call)), operands.lora_a.t(), as_matrix(outputs.low_rank));
    gemm::multiply(as_matrix(outputs.low_rank), operands.lora_b.t(), output);
    epilogue.addend = output;
  }
  gemm::multiply(as_matrix(call.input), operands.weight.t(), output, epilogue);
}

void Linear::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                      const Inputs& addends) {
  const Layer& layer = call.layer;
  const Layer& wanted = gradients.layer;
  const LinearOperands operands(layer, outputs);
  const at::Tensor gradient = as_matrix(incoming.output).contiguous();
  if (wanted.bias.defined()) gemm::sum_rows(gradient, wanted.bias);
  if (wanted.weight.values.defined()) {
    gemm::multiply(gradient.t(), as_matrix(call.input), wanted.weight.values, {.addend = addends.layer.weight.values});
  }
  if (wanted.lora_b.defined()) gemm::multiply(gradient.t(), as_matrix(outputs.low_rank), wanted.lora_b);
  at::Tensor grad_low_rank;
  if (layer.lora_a.defined() && (wanted.lora_a.defined() || gradients.input.defined())) {
    grad_low_rank = gradient.new_empty({gradient.size(0), layer.lora_a.size(0)});
    gemm::multiply(gradient, operands.lora_b, grad_low_rank);
  }
  if (wanted.lora_a.defined()) gemm::multiply(grad_low_rank.t(), as_matrix(adapter_input(call)), wanted.lora_a);
  if (!gradients.input.defined()) return;

  const at::Tensor grad_input = as_matrix(gradients.input);
  gemm::Epilogue epilogue{.addend = as_matrix(addends.input)};
  if (layer.lora_a.defined()) {
    const bool is_dropped = layer.dropout_mask.defined();
    gemm::multiply(grad_low_rank, operands.lora_a, grad_input, is_dropped ? gemm::Epilogue() : epilogue);
    if (is_dropped) grad_input.mul_(as_matrix(layer.dropout_mask));
    if (is_dropped && epilogue.addend.defined()) grad_input.add_(epilogue.addend);
    epilogue.addend = grad_input;
  }
  gemm::multiply(gradient, operands.weight, grad_input, epilogue);
}

}  // namespace heddle::backends
