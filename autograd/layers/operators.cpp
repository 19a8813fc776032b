// The functions around attention as operators. Each is a composition, so it works in every mode that its steps do.

#include <heddle/autograd/layers/names.h>
#include <heddle/autograd/rotary.h>
#include <torch/library.h>

#include <algorithm>

namespace heddle::autograd {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;

at::Tensor given(OptionalTensor tensor) { return tensor.value_or(at::Tensor()); }

at::Tensor rotary_operator(const at::Tensor& input, OptionalTensor cos, OptionalTensor sin, bool interleaved,
                           OptionalTensor norm_weight, double eps, bool zero_centered) {
  return apply_rotary(input, {given(cos), given(sin), interleaved}, given(norm_weight), eps,
                      zero_centered ? NormType::kZeroCenteredRms : NormType::kRms);
}

at::Tensor linear_operator(const at::Tensor& input, const at::Tensor& weight, OptionalTensor bias,
                           OptionalTensor lora_down, OptionalTensor lora_up, double lora_dropout_p) {
  return fused_linear(input, {weight, given(bias), {given(lora_down), given(lora_up), lora_dropout_p}});
}

at::Tensor mlp_operator(const at::Tensor& input, const at::Tensor& expand_weight, OptionalTensor expand_bias,
                        const at::Tensor& contract_weight, OptionalTensor contract_bias, std::string_view activation,
                        bool gated) {
  const auto found = std::ranges::find(kActivationNames, activation);
  TORCH_CHECK_VALUE(found != kActivationNames.end(), "fused_mlp: activation must be one of ",
                    c10::Join(", ", kActivationNames), ", but is \"", activation, '"');
  return fused_mlp(input, {expand_weight, given(expand_bias)}, {contract_weight, given(contract_bias)},
                   static_cast<Activation>(found - kActivationNames.begin()), gated);
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def("fused_layer_norm(Tensor input, Tensor weight, Tensor bias, float eps=1e-05) -> Tensor",
              fused_layer_norm);

  library.def("fused_rms_norm(Tensor input, Tensor weight, float eps=1e-06, *, bool zero_centered=False) -> Tensor",
              fused_rms_norm);

  library.def(R"(apply_rotary(
      Tensor input, Tensor? cos, Tensor? sin, bool interleaved=False, *, Tensor? norm_weight=None, float eps=1e-06,
      bool zero_centered=False
      ) -> Tensor)",
              rotary_operator);

  library.def(R"(fused_linear(
      Tensor input, Tensor weight, Tensor? bias=None, *, Tensor? lora_down=None, Tensor? lora_up=None,
      float lora_dropout_p=0.0
      ) -> Tensor)",
              linear_operator);

  library.def(R"(fused_mlp(
      Tensor input, Tensor expand_weight, Tensor? expand_bias, Tensor contract_weight, Tensor? contract_bias, *,
      str activation="gelu", bool gated=False
      ) -> Tensor)",
              mlp_operator);
}

}  // namespace
}  // namespace heddle::autograd
