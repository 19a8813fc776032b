#include <heddle/autograd/support/checks.h>
#include <heddle/modules/spatial_attention.h>
#include <heddle/modules/support/options.h>

namespace heddle {
namespace {

// Any number of axes of positions as the two that a convolution takes.
at::Tensor as_image(const at::Tensor& map) { return map.dim() == 4 ? map : map.flatten(2).unflatten(2, {1, -1}); }

}  // namespace

void describe(yaml::Fields& fields, SpatialAttentionOptions& options) {
  modules::describe_type(fields, SpatialAttentionOptions::kType);
  modules::describe_size(fields, "channels", options.channels());
  for (const auto& [key, count] :
       {std::pair{"num_heads", &options.num_heads()}, {"num_groups", &options.num_groups()}}) {
    fields.optional(key, *count);
    fields.check(*count > 0 && options.channels() % *count == 0, key,
                 c10::str("must divide channels = ", options.channels(), ", but is ", *count));
  }
  fields.optional("eps", options.eps());
  fields.check(options.eps() >= 0, "eps", "must not be negative");
  modules::describe_size(fields, "context_channels", options.context_channels());
  modules::describe_shared(fields, options.shared());
}

SpatialAttentionImpl::SpatialAttentionImpl(SpatialAttentionOptions settings) : options(std::move(settings)) {
  SpatialAttentionImpl::reset();
}

void SpatialAttentionImpl::reset() {
  modules::validate(options);
  const int64_t channels = options.channels();
  const auto projection = [&](const char* name, int64_t inputs, int64_t parts) {
    return register_module(name, torch::nn::Conv2d(inputs, parts * channels, 1));
  };
  norm = register_module(
      "norm", torch::nn::GroupNorm(torch::nn::GroupNormOptions(options.num_groups(), channels).eps(options.eps())));
  if (const std::optional<int64_t> context_channels = options.context_channels()) {
    q = projection("q", channels, 1);
    kv = projection("kv", *context_channels, 2);
  } else {
    qkv = projection("qkv", channels, 3);
  }
  out = projection("out", channels, 1);
}

void SpatialAttentionImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

at::Tensor SpatialAttentionImpl::forward(const at::Tensor& input, const at::Tensor& mask, const at::Tensor& context) {
  const autograd::Checks check(SpatialAttentionOptions::kType);
  const auto checked_image = [&](const char* name, const at::Tensor& map, int64_t channels) {
    check.floats(name, map);
    check(map.dim() >= 3 && map.sym_size(1) == channels, name, " must be [B, ", channels, ", ...], but is ",
          map.sym_sizes());
    return as_image(map);
  };
  check(context.defined() == options.context_channels().has_value(),
        context.defined() ? "a context needs the option context_channels"
                          : "context_channels is set, but no context was given");

  const at::Tensor normed = norm(checked_image("input", input, options.channels()));
  std::vector<at::Tensor> parts;
  if (context.defined()) {
    parts = kv(checked_image("context", context, options.context_channels().value_or(0))).chunk(2, 1);
    parts.insert(parts.begin(), q(normed));
  } else {
    parts = qkv(normed).chunk(3, 1);
  }
  const auto settings = modules::call_options<SpatialAttentionFuncOptions>(*this);
  return input +
         out(spatial_attention(parts[0], parts[1], parts[2], options.num_heads(), mask, settings)).view_as(input);
}

}  // namespace heddle
