#include <heddle/autograd/layers/names.h>
#include <heddle/modules/fused_mlp.h>
#include <heddle/modules/support/options.h>

namespace heddle {

void describe(yaml::Fields& fields, FusedMlpOptions& options) {
  modules::describe_type(fields, FusedMlpOptions::kType);
  modules::describe_size(fields, "embed_dim", options.embed_dim());
  modules::describe_size(fields, "hidden_dim", options.hidden_dim());
  fields.choice("activation", options.activation(), autograd::kActivationNames);
  fields.optional("gated", options.gated());
  fields.optional("bias", options.bias());
  fields.optional_section("lora", options.lora());
}

FusedMlpImpl::FusedMlpImpl(FusedMlpOptions settings) : options(std::move(settings)) { FusedMlpImpl::reset(); }

void FusedMlpImpl::reset() {
  modules::validate(options);
  const int64_t width = options.embed_dim();
  const int64_t hidden = options.hidden_dim().value_or(4 * width);
  const auto linear = [&](const char* name, FusedLinearOptions sizes) {
    return register_module(name, FusedLinear(sizes.bias(options.bias()).placement(options.placement())));
  };
  std::vector<LinearPart> parts{{"up", hidden}};
  if (options.gated()) parts.insert(parts.begin(), LinearPart{"gate", hidden});
  const auto targets = options.lora().value_or(LoraOptions()).targets().value_or(std::vector<std::string>());
  if (options.gated() && std::ranges::count(targets, "gate_up") > 0) parts = {{"gate_up", 2 * hidden}};
  expand = linear("expand", {width, parts});
  contract = linear("contract", {hidden, width, "down"});
  if (const std::optional<LoraOptions>& lora = options.lora())
    register_module("lora", add_lora(*lora, {expand, contract}));
}

void FusedMlpImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

// NOLINTNEXTLINE(readability-make-member-function-const): AnyModule takes no const `forward`
at::Tensor FusedMlpImpl::forward(const at::Tensor& input) {
  return fused_mlp(input, expand->weights(), contract->weights(), options.activation(), options.gated());
}

at::Tensor FusedMlpImpl::forward_pre_norm(Residual& residual, const NormWeights& norm) const {
  return fused_mlp(residual, norm, expand->weights(), contract->weights(), options.activation(), options.gated());
}

}  // namespace heddle
