#include <heddle/autograd/saved/recipes.h>

namespace heddle::autograd {

void offer_norm(const backends::Norm::Call& call, const backends::Norm::Outputs& outputs) {
  offer_elementwise<backends::Norm>(call, {outputs.output, outputs.rounded_output});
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
          .transposed_weight = {outputs.transposed_weight.values},
          .transposed_input = {outputs.transposed_input.values}};
}

void offer_linear(const backends::Linear::Call& call, const backends::Linear::Outputs& outputs) {
  offer_weight_copies(call.layer, outputs);
  offer_results<backends::Linear, Cost::kGemm>(call, worth_a_gemm(outputs));
}

}  // namespace heddle::autograd
