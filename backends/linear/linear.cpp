#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>

#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/linear/linear.h>
#include <algorithm>
#include <utility>

namespace heddle::backends {
namespace {

at::Tensor in_input_type(const Linear::Call& call, const at::Tensor& tensor) {
  return tensor.defined() ? tensor.to(call.input.scalar_type()) : tensor;
}

at::Tensor adapter_input(const Linear::Layer& layer, const at::Tensor& input) {
  return layer.dropout_mask.defined() ? input * layer.dropout_mask : input;
}

/// A layer's matrices as its 16-bit GEMMs read them.
struct LinearOperands {
  LinearOperands(const Linear::Layer& layer, const Linear::Outputs& outputs)
      : weight(outputs.rounded_weight.defined() ? outputs.rounded_weight : layer.weight),
        lora_a(outputs.rounded_lora_a.defined() ? outputs.rounded_lora_a : layer.lora_a),
        lora_b(outputs.rounded_lora_b.defined() ? outputs.rounded_lora_b : layer.lora_b) {}

  gemm::Operand weight;
  gemm::Operand lora_a;
  gemm::Operand lora_b;
};

// Returns the input's FP8 operand, and writes the transposed copy that is among the outputs, if there is one.
gemm::Operand float8_input(const Linear::Call& call, const Linear::Outputs& outputs) {
  const Float8Use& float8 = call.layer.float8;
  if (float8.input.plain.values.defined()) return float8.input.plain.operand();
  const at::Tensor matrix = as_matrix(call.input);
  const gemm::Float8Matrix plain = gemm::empty_float8(matrix, gemm::kFloat8, float8.scales_rows);
  gemm::quantize(matrix, {plain, outputs.transposed_input});
  return plain.operand();
}

// Does for the weight what `float8_input` does.
gemm::Operand float8_weight(const Linear::Layer& layer, const Linear::Outputs& outputs) {
  const gemm::Float8Matrix plain = gemm::empty_float8(layer.weight, gemm::kFloat8);
  gemm::quantize_weight(layer.weight, {plain, outputs.transposed_weight});
  return plain.operand();
}

// Returns the weight [N, E] for the input's gradient.
gemm::Operand float8_weight_for_backward(const Linear::Layer& layer, gemm::Float8Matrix transposed) {
  if (!transposed.values.defined()) {
    transposed = gemm::empty_transposed_float8(layer.weight, gemm::kFloat8);
    gemm::quantize_weight(layer.weight, {.transposed = transposed});
  }
  // Only an emulated GEMM can have an N that was padded.
  transposed.values = transposed.values.narrow_symint(1, 0, layer.out_features());
  return transposed.operand().t();
}

gemm::Float8Copies empty_gradient_copies(const at::Tensor& gradient, const Linear::Inputs& gradients) {
  return gemm::empty_float8_copies(
      as_matrix(gradient), gemm::kFloat8Gradient,
      {.plain = gradients.input.defined(), .transposed = gradients.layer.weight.values.defined()});
}

}  // namespace

LinearLayer LinearLayer::with_input(const gemm::Float8Copies& copies) const {
  LinearLayer layer = *this;
  layer.float8.input = copies;
  for_each_tensor(layer.float8.input, [](at::Tensor& copy) {
    if (copy.defined()) copy = copy.detach();
  });
  return layer;
}

Linear::Outputs Linear::compose(const Call& call) {
  const Layer& layer = call.layer;
  TORCH_CHECK_NOT_IMPLEMENTED(!layer.float8.is_on,
                              "a linear layer in FP8 has no second derivative and no forward mode; use bfloat16");
  const at::Tensor output =
      at::linear(call.input, layer.weight.to(call.input.scalar_type()), in_input_type(call, layer.bias));
  if (!layer.lora_a.defined()) return {output};
  const at::Tensor low_rank = at::linear(adapter_input(layer, call.input), in_input_type(call, layer.lora_a));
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
  Outputs outputs{tokens_of(layer.out_features()),
                  layer.lora_a.defined() ? tokens_of(layer.lora_a.sym_size(0)) : at::Tensor(),
                  layer.weight.is_quantized() || layer.float8.is_on ? at::Tensor() : rounded(layer.weight.values),
                  rounded(layer.lora_a), rounded(layer.lora_b)};
  if (!layer.input_forms().transposed) return outputs;
  outputs.transposed_weight = gemm::empty_transposed_float8(layer.weight, gemm::kFloat8);
  if (!layer.float8.input.transposed.values.defined()) {
    outputs.transposed_input =
        gemm::empty_transposed_float8(as_matrix(call.input), gemm::kFloat8, layer.float8.scales_rows);
  }
  return outputs;
}

void Linear::forget_unread_input(Layer& layer, at::Tensor& input) {
  const bool was_given = std::exchange(layer.float8.input.plain.values, {}).defined();
  if (!layer.reads_floats() && !was_given) input = stand_in_for(input);
}

void Linear::forget_unread(Inputs& inputs, Outputs& outputs) {
  forget_unread_input(inputs.layer, inputs.input);
  outputs.output.reset();
}

int64_t Linear::workspace_bytes(const Layer& layer, int64_t tokens, int64_t element_size, bool is_backward) {
  const int64_t width = layer.in_features().expect_int();
  const int64_t rows = layer.out_features().expect_int();
  const bool skips_floats = layer.float8.is_on && layer.weight.format == WeightFormat::kNf4;
  const int64_t decoded = layer.weight.is_quantized() && !skips_floats ? rows * width * element_size : 0;
  const int64_t dropped = layer.dropout_mask.defined() ? tokens * width * element_size : 0;
  if (!layer.float8.is_on) return std::max(decoded, dropped);
  const int64_t input = layer.float8.input.plain.values.defined() ? 0 : tokens * width;
  if (!is_backward) return std::max(decoded, dropped) + input + (rows * width);
  return dropped + (layer.float8.trains_weight ? 2 * tokens * rows : decoded + ((tokens + width) * rows));
}

gemm::Float8Matrix Linear::empty_float8_input(const Call& call, const Outputs& outputs) {
  const Float8Use& float8 = call.layer.float8;
  if (!float8.is_on) return {};
  gemm::Float8Matrix input = gemm::empty_float8(as_matrix(call.input), gemm::kFloat8, float8.scales_rows);
  if (float8.trains_weight) input.scales = outputs.transposed_input.scales;
  return input;
}

// In both passes LoRA's product comes first. The large GEMM then adds it in its epilogue, where reading it is free.
void Linear::forward(const Call& call, const Outputs& outputs, const ForwardFusion& fusion) {
  const Layer& layer = call.layer;
  if (outputs.rounded_weight.defined()) outputs.rounded_weight.copy_(layer.weight.values);
  if (outputs.rounded_lora_a.defined()) outputs.rounded_lora_a.copy_(layer.lora_a);
  if (outputs.rounded_lora_b.defined()) outputs.rounded_lora_b.copy_(layer.lora_b);
  LinearOperands operands(layer, outputs);
  gemm::Operand input = as_matrix(call.input);
  if (layer.float8.is_on) {
    input = float8_input(call, outputs);
    operands.weight = float8_weight(layer, outputs);
  }
  const at::Tensor output = as_matrix(outputs.output);
  gemm::Epilogue epilogue{.bias = in_input_type(call, layer.bias), .gelu = as_matrix(fusion.gelu)};
  if (layer.lora_a.defined() && !fusion.has_low_rank) {
    gemm::multiply(as_matrix(adapter_input(layer, call.input)), operands.lora_a.t(), as_matrix(outputs.low_rank));
  }
  if (layer.lora_a.defined() && !layer.defers_update) {
    gemm::multiply(as_matrix(outputs.low_rank), operands.lora_b.t(), output);
    epilogue.addend = output;
  }
  gemm::multiply(input, operands.weight.t(), output, epilogue);
}

void Linear::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                      const Inputs& addends) {
  const LinearBackward pass(call.layer, outputs, gradients, incoming.output);
  pass.write_weight_gradients(call.input, addends.layer);
  pass.write_input_gradient(addends.input);
}

std::optional<gemm::Float8Copies> LinearBackward::empty_float8_copies(const Linear::Layer& layer,
                                                                      const at::Tensor& gradient,
                                                                      const Linear::Inputs& gradients) {
  return layer.float8.is_on ? std::optional(empty_gradient_copies(gradient, gradients)) : std::nullopt;
}

gemm::Float8Matrix LinearBackward::empty_transposed_input(const at::Tensor& like) const {
  if (!layer_.float8.is_on || !gradients_.layer.weight.values.defined()) return {};
  return {gemm::empty_transposed_float8(as_matrix(like), gemm::kFloat8).values, outputs_.transposed_input.scales};
}

LinearBackward::LinearBackward(Linear::Layer layer, Linear::Outputs outputs, Linear::Inputs gradients,
                               const at::Tensor& gradient, const BackwardFusion& fusion)
    : layer_(std::move(layer)),
      outputs_(std::move(outputs)),
      gradients_(std::move(gradients)),
      gradient_(gradient.defined() ? as_matrix(gradient).contiguous() : gradient),
      grad_low_rank_(fusion.grad_low_rank) {
  const Linear::Layer& wanted = gradients_.layer;
  if (fusion.quantized) {
    float8_gradient_ = *fusion.quantized;
  } else if (layer_.float8.is_on) {
    quantize_gradient(Float8Gradient::of(gradient));
  } else if (wanted.bias.defined()) {
    gemm::sum_rows(gradient_, wanted.bias);
  }
  if (wanted.lora_b.defined()) gemm::multiply(gradient_.t(), as_matrix(outputs_.low_rank), wanted.lora_b);
  if (layer_.lora_a.defined() && !grad_low_rank_.defined() && (wanted.lora_a.defined() || gradients_.input.defined())) {
    grad_low_rank_ = gradient_.new_empty({gradient_.size(0), layer_.lora_a.size(0)});
    gemm::multiply(gradient_, LinearOperands(layer_, outputs_).lora_b, grad_low_rank_);
  }
  if (!layer_.reads_floats()) gradient_.reset();
}

void LinearBackward::quantize_gradient(const Float8Gradient* given) {
  const Linear::Layer& wanted = gradients_.layer;
  // The weight's gradient sums over the tokens, so its GEMM cannot take a scale for each. The gradient takes them.
  const at::Tensor of_tokens = layer_.float8.scales_rows ? outputs_.transposed_input.scales : at::Tensor();
  if (given == nullptr || !given->is_accepted()) {
    float8_gradient_ = empty_gradient_copies(gradient_, gradients_);
    return gemm::quantize(gradient_, float8_gradient_, {.row_factors = of_tokens, .row_sum = wanted.bias});
  }
  float8_gradient_.plain = given->plain;
  if (wanted.weight.values.defined()) float8_gradient_.transposed = gemm::transposed(given->plain, of_tokens);
  if (wanted.bias.defined()) gemm::sum_rows(given->partial_sums, wanted.bias);
}

void LinearBackward::write_input_gradient(const at::Tensor& addend, bool adds_update) const {
  if (!gradients_.input.defined()) return;
  const LinearOperands operands(layer_, outputs_);
  const at::Tensor grad_input = as_matrix(gradients_.input);
  const gemm::Operand weight =
      layer_.float8.is_on ? float8_weight_for_backward(layer_, outputs_.transposed_weight) : operands.weight;
  gemm::Epilogue epilogue{.addend = as_matrix(addend)};
  if (layer_.lora_a.defined() && adds_update) {
    const bool is_dropped = layer_.dropout_mask.defined();
    gemm::multiply(grad_low_rank_, operands.lora_a, grad_input, is_dropped ? gemm::Epilogue() : epilogue);
    if (is_dropped) grad_input.mul_(as_matrix(layer_.dropout_mask));
    if (is_dropped && epilogue.addend.defined()) grad_input.add_(epilogue.addend);
    epilogue.addend = grad_input;
  }
  gemm::multiply(layer_.float8.is_on ? float8_gradient_.plain.operand() : gradient_, weight, grad_input, epilogue);
}

void LinearBackward::write_weight_gradients(const at::Tensor& input, const Linear::Layer& addends,
                                            const at::Tensor& transposed_input) const {
  const Linear::Layer& wanted = gradients_.layer;
  if (wanted.lora_a.defined())
    gemm::multiply(grad_low_rank_.t(), as_matrix(adapter_input(layer_, input)), wanted.lora_a);
  if (!wanted.weight.values.defined()) return;
  const gemm::Epilogue epilogue{.addend = addends.weight.values};
  if (!layer_.float8.is_on) return gemm::multiply(gradient_.t(), as_matrix(input), wanted.weight.values, epilogue);
  const gemm::Float8Matrix& given = layer_.float8.input.transposed;
  gemm::Float8Matrix saved = given.values.defined() ? given : outputs_.transposed_input;
  if (transposed_input.defined()) saved.values = transposed_input;
  if (layer_.float8.scales_rows) saved.scales.reset();
  gemm::multiply(float8_gradient_.transposed.operand(), saved.operand().t(), wanted.weight.values, epilogue);
}

}  // namespace heddle::backends
