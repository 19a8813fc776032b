#include <heddle/modules/fused_attention.h>
#include <heddle/modules/support/options.h>
#include <torch/types.h>

namespace heddle {
namespace {

template <typename Options>
void describe_attention(yaml::Fields& fields, Options& options) {
  const auto divides = [](int64_t part, int64_t whole) { return part > 0 && whole % part == 0; };

  modules::describe_type(fields, Options::kType);
  modules::describe_size(fields, "embed_dim", options.embed_dim());
  modules::describe_size(fields, "num_heads", options.num_heads());
  fields.optional("num_kv_heads", options.num_kv_heads());
  fields.check(divides(options.num_kv_heads().value_or(1), options.num_heads()), "num_kv_heads",
               "must divide num_heads = " + std::to_string(options.num_heads()));
  modules::describe_size(fields, "head_dim", options.head_dim());
  fields.check(options.head_dim() || divides(options.num_heads(), options.embed_dim()), "num_heads",
               "must divide embed_dim = " + std::to_string(options.embed_dim()) + ", unless head_dim is set");
  fields.optional("bias", options.bias());
  fields.optional("output_projection", options.output_projection());
  modules::describe_shared(fields, options.shared());
  fields.optional("alibi", options.alibi());
  fields.optional("sinks", options.sinks());
}

template <typename Module>
void register_members(Module& module) {
  const auto& options = module.options;
  const int64_t head_dim = options.head_dim().value_or(options.embed_dim() / options.num_heads());
  const int64_t all_heads = options.num_heads() + (2 * options.num_kv_heads().value_or(options.num_heads()));
  const auto linear = [&](const char* name, int64_t inputs, int64_t outputs) {
    return module.register_module(name,
                                  torch::nn::Linear(torch::nn::LinearOptions(inputs, outputs).bias(options.bias())));
  };
  module.qkv = linear("qkv", options.embed_dim(), all_heads * head_dim);
  if (options.output_projection()) module.out = linear("out", options.num_heads() * head_dim, options.embed_dim());
  if (options.alibi()) module.alibi = module.register_module("alibi", Alibi(options.num_heads()));
  if (options.sinks()) module.sinks = module.register_parameter("sinks", torch::zeros({options.num_heads()}));
}

template <typename Module>
FusedAttentionFuncOptions call_options(const Module& module, const at::Tensor& memory, const BatchLayout& batch) {
  return modules::call_options<FusedAttentionFuncOptions>(module)
      .num_kv_heads(module.options.num_kv_heads())
      .memory(memory)
      .key_lengths(batch.key_lengths)
      .alibi_slopes(module.alibi ? module.alibi->slopes : at::Tensor())
      .sinks(module.sinks);
}

at::Tensor project(torch::nn::Linear& out, const at::Tensor& context) { return out ? out(context) : context; }

}  // namespace

void describe(yaml::Fields& fields, FusedAttentionOptions& options) { describe_attention(fields, options); }

void describe(yaml::Fields& fields, FusedAttentionWithLayerNormOptions& options) {
  describe_attention(fields, options);
  fields.optional("eps", options.eps());
  fields.check(options.eps() >= 0, "eps", "must not be negative");
}

FusedAttentionImpl::FusedAttentionImpl(FusedAttentionOptions settings) : options(std::move(settings)) {
  FusedAttentionImpl::reset();
}

void FusedAttentionImpl::reset() {
  modules::validate(options);
  register_members(*this);
}

void FusedAttentionImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

at::Tensor FusedAttentionImpl::forward(const at::Tensor& input, const at::Tensor& mask, const at::Tensor& memory,
                                       const BatchLayout& batch) {
  return project(out, fused_attention(input, qkv->weight, qkv->bias, options.num_heads(), mask,
                                      call_options(*this, memory, batch)));
}

FusedAttentionOutputs FusedAttentionImpl::forward_with_weights(const at::Tensor& input, const at::Tensor& mask,
                                                               const at::Tensor& memory, const BatchLayout& batch) {
  FusedAttentionOutputs outputs = fused_attention_with_weights(
      input, {qkv->weight, qkv->bias}, options.num_heads(), mask, call_options(*this, memory, batch).backend("auto"));
  outputs.context = project(out, outputs.context);
  return outputs;
}

FusedAttentionWithLayerNormImpl::FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions settings)
    : options(std::move(settings)) {
  FusedAttentionWithLayerNormImpl::reset();
}

void FusedAttentionWithLayerNormImpl::reset() {
  modules::validate(options);
  norm = register_module("norm",
                         torch::nn::LayerNorm(torch::nn::LayerNormOptions({options.embed_dim()}).eps(options.eps())));
  register_members(*this);
}

void FusedAttentionWithLayerNormImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

std::tuple<at::Tensor, at::Tensor> FusedAttentionWithLayerNormImpl::forward(const at::Tensor& input,
                                                                            const at::Tensor& mask,
                                                                            const at::Tensor& memory,
                                                                            const BatchLayout& batch) {
  const auto [context, normed] =
      fused_attention_with_layer_norm(input, norm->weight, norm->bias, qkv->weight, qkv->bias, options.num_heads(),
                                      mask, call_options(*this, memory, batch).eps(options.eps()));
  return {project(out, context), normed};
}

FusedAttentionOutputs FusedAttentionWithLayerNormImpl::forward_with_weights(const at::Tensor& input,
                                                                            const at::Tensor& mask,
                                                                            const at::Tensor& memory,
                                                                            const BatchLayout& batch) {
  FusedAttentionOutputs outputs =
      fused_attention_with_weights(input, {qkv->weight, qkv->bias, norm->weight, norm->bias}, options.num_heads(), mask,
                                   call_options(*this, memory, batch).eps(options.eps()).backend("auto"));
  outputs.context = project(out, outputs.context);
  return outputs;
}

}  // namespace heddle
