#include <heddle/autograd/saved/recipes.h>

namespace heddle::autograd {

void offer_norm(const backends::Norm::Call& call, const backends::Norm::Outputs& outputs) {
  backends::Norm::Call part = call;
  part.forms = {};
  offer_elementwise<backends::Norm>(part, {outputs.output, outputs.rounded_output});
  if (!call.forms.plain) return;
  part.forms = {.floats = false, .plain = true, .transposed = call.forms.transposed};
  part.is_only_rounded = true;
  offer_elementwise<backends::Norm>(part, {.float8 = outputs.float8});
}

backends::Linear::Layer as_recomputed(backends::Linear::Layer layer) {
  if (layer.reads_floats()) layer.float8.input = {};
  return layer;
}

void offer_weight_copies(const backends::Linear::Layer& layer, const backends::Linear::Outputs& outputs) {
  const auto offer_cast = [](const at::Tensor& master, const at::Tensor& copy) {
    if (!copy.defined()) return;
    const auto cast = [type = copy.scalar_type()](const std::vector<at::Tensor>& restored) {
      return std::vector{empty_contiguous(restored[0], type).copy_(restored[0])};
    };
    Ledger::current()->offer(Cost::kElementwise, {master}, {copy}, cast);
  };
  offer_cast(layer.weight.values, outputs.rounded_weight);
  offer_cast(layer.lora_a, outputs.rounded_lora_a);
  offer_cast(layer.lora_b, outputs.rounded_lora_b);
}

backends::Linear::Outputs worth_a_gemm(const backends::Linear::Outputs& outputs) {
  return {.output = outputs.output,
          .transposed_weight = outputs.transposed_weight,
          .transposed_input = {outputs.transposed_input.values}};
}

void offer_linear(const backends::Linear::Call& call, const backends::Linear::Outputs& outputs) {
  offer_weight_copies(call.layer, outputs);
  offer_results<backends::Linear, Cost::kGemm>({{call.input, as_recomputed(call.layer)}}, worth_a_gemm(outputs));
}

}  // namespace heddle::autograd
