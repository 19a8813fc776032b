// The functions around attention as operators. Each is a composition, so it works in every mode that its steps do.

#include <heddle/autograd/layers/names.h>
#include <heddle/autograd/residual_norm.h>
#include <heddle/autograd/rotary.h>
#include <torch/library.h>

#include <algorithm>

namespace heddle::autograd {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;

at::Tensor given(OptionalTensor tensor) { return tensor.value_or(at::Tensor()); }

template <typename Enum>
Enum value_named(const char* argument, std::string_view name, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, name);
  TORCH_CHECK_VALUE(found != names.end(), argument, " must be one of ", c10::Join(", ", names), ", but is \"", name,
                    '"');
  return static_cast<Enum>(found - names.begin());
}

at::Tensor rotary_operator(const at::Tensor& input, OptionalTensor cos, OptionalTensor sin, bool interleaved,
                           OptionalTensor norm_weight, double eps, bool zero_centered) {
  return apply_rotary(input, {given(cos), given(sin), interleaved}, given(norm_weight), eps, zero_centered);
}

at::Tensor linear_operator(const at::Tensor& input, const at::Tensor& weight, OptionalTensor bias,
                           OptionalTensor lora_down, OptionalTensor lora_up, double lora_dropout_p) {
  return fused_linear(input, {weight, given(bias), {given(lora_down), given(lora_up), lora_dropout_p}});
}

at::Tensor mlp_operator(const at::Tensor& input, const at::Tensor& expand_weight, OptionalTensor expand_bias,
                        const at::Tensor& contract_weight, OptionalTensor contract_bias, std::string_view activation,
                        bool gated, OptionalTensor expand_lora_down, OptionalTensor expand_lora_up,
                        OptionalTensor contract_lora_down, OptionalTensor contract_lora_up) {
  return fused_mlp(input, {expand_weight, given(expand_bias), {given(expand_lora_down), given(expand_lora_up)}},
                   {contract_weight, given(contract_bias), {given(contract_lora_down), given(contract_lora_up)}},
                   value_named<Activation>("fused_mlp: activation", activation, kActivationNames), gated);
}

at::Tensor norm_operator(const at::Tensor& input, OptionalTensor weight, OptionalTensor bias, double eps,
                         std::string_view norm_type, OptionalTensor scale, OptionalTensor shift) {
  const auto type = value_named<NormType>("fused_norm: norm_type", norm_type, kNormNames);
  return fused_norm(input, {given(weight), given(bias), type, eps, given(scale), given(shift)});
}

std::tuple<at::Tensor, at::Tensor> residual_norm_operator(const at::Tensor& stream, const at::Tensor& update,
                                                          const at::Tensor& weight, OptionalTensor bias,
                                                          double dropout_p, double eps, std::string_view norm_type,
                                                          OptionalTensor scale, OptionalTensor shift,
                                                          OptionalTensor gate) {
  const auto type = value_named<NormType>("fused_residual_norm: norm_type", norm_type, kNormNames);
  const ResidualNormOutputs outputs =
      fused_residual_norm({.stream = stream, .update = update, .dropout_p = dropout_p, .gate = given(gate)},
                          {weight, given(bias), type, eps, given(scale), given(shift)});
  return {outputs.sum, outputs.normed};
}

at::Tensor loss_operator(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                         int64_t ignore_index, std::string_view reduction, double softcap) {
  const auto kind = value_named<Reduction>("linear_cross_entropy: reduction", reduction, kReductionNames);
  return linear_cross_entropy(
      input, weight, target,
      LinearCrossEntropyFuncOptions().ignore_index(ignore_index).reduction(kind).softcap(softcap));
}

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def("fused_layer_norm(Tensor input, Tensor weight, Tensor bias, float eps=1e-05) -> Tensor",
              fused_layer_norm);

  library.def("fused_rms_norm(Tensor input, Tensor weight, float eps=1e-06, *, bool zero_centered=False) -> Tensor",
              fused_rms_norm);

  library.def(R"(fused_norm(
      Tensor input, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, str norm_type="layer",
      Tensor? scale=None, Tensor? shift=None
      ) -> Tensor)",
              norm_operator);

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
      str activation="gelu", bool gated=False, Tensor? expand_lora_down=None, Tensor? expand_lora_up=None,
      Tensor? contract_lora_down=None, Tensor? contract_lora_up=None
      ) -> Tensor)",
              mlp_operator);

  library.def(R"(fused_residual_norm(
      Tensor stream, Tensor update, Tensor weight, Tensor? bias=None, float dropout_p=0.0, float eps=1e-05, *,
      str norm_type="layer", Tensor? scale=None, Tensor? shift=None, Tensor? gate=None
      ) -> (Tensor, Tensor))",
              residual_norm_operator);

  library.def(R"(linear_cross_entropy(
      Tensor input, Tensor weight, Tensor target, *, int ignore_index=-100, str reduction="mean", float softcap=0.0
      ) -> Tensor)",
              loss_operator);

  // vmap must see dropout draw its seed, to apply its `randomness`.
  library.impl("fused_linear", c10::DispatchKey::FuncTorchBatchedDecomposition, linear_operator);
  library.impl("fused_residual_norm", c10::DispatchKey::FuncTorchBatchedDecomposition, residual_norm_operator);
}

}  // namespace
}  // namespace heddle::autograd
