#include <heddle/autograd/layers/names.h>
#include <heddle/modules/fused_mlp.h>
#include <heddle/modules/support/linear.h>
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
  expand = register_module("expand", modules::make_linear(width, options.gated() ? 2 * hidden : hidden, options.bias(),
                                                          options.placement()));
  contract = register_module("contract", modules::make_linear(hidden, width, options.bias(), options.placement()));
  if (const std::optional<LoraOptions>& adapters = options.lora()) {
    std::vector<LoraImpl::Part> parts{{"expand", "up", width, hidden}, {"contract", "down", hidden, width}};
    if (options.gated()) parts.insert(parts.begin(), {"expand", "gate", width, hidden});
    lora = register_module("lora", Lora(*adapters, parts));
  }
}

void FusedMlpImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

// NOLINTNEXTLINE(readability-make-member-function-const): AnyModule takes no const `forward`
at::Tensor FusedMlpImpl::forward(const at::Tensor& input) {
  return fused_mlp(input, modules::weights_of(expand, lora, "expand"), modules::weights_of(contract, lora, "contract"),
                   options.activation(), options.gated());
}

}  // namespace heddle
