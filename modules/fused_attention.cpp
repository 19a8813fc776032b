#include <heddle/autograd/support/checks.h>
#include <heddle/modules/factory.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/support/cache_step.h>
#include <heddle/modules/support/linear.h>
#include <heddle/modules/support/options.h>
#include <torch/types.h>

namespace heddle {
namespace {

template <typename Options>
int64_t head_dim_of(const Options& options) {
  return options.head_dim().value_or(options.embed_dim() / options.num_heads());
}

template <typename Module>
void register_projections(Module& module) {
  const auto& options = module.options;
  const int64_t width = options.embed_dim();
  const int64_t source = options.memory_dim().value_or(width);
  const int64_t queries = options.num_heads() * head_dim_of(options);
  const int64_t keys = options.num_kv_heads().value_or(options.num_heads()) * head_dim_of(options);
  const auto linear = [&](const char* name, int64_t inputs, int64_t outputs, bool bias) {
    return module.register_module(name, modules::make_linear(inputs, outputs, bias, options.placement()));
  };
  std::vector<LoraImpl::Part> parts{
      {"qkv", "q", width, queries}, {"qkv", "k", source, keys}, {"qkv", "v", source, keys}};
  if (options.memory_dim()) {
    module.q = linear("q", width, queries, options.bias());
    module.kv = linear("kv", source, 2 * keys, options.bias());
    parts[1].weight = parts[2].weight = "kv";
  } else {
    module.qkv = linear("qkv", width, queries + (2 * keys), options.bias());
  }
  const std::optional<LoraOptions>& lora = options.lora();
  if (lora && !options.memory_dim() &&
      std::ranges::count(lora->targets().value_or(std::vector<std::string>()), "qkv") > 0) {
    parts = {{"qkv", "qkv", width, queries + (2 * keys)}};
  }
  if (options.output_projection()) {
    module.out = linear("out", queries, width, options.output_bias().value_or(options.bias()));
    parts.push_back({"out", "out", queries, width});
  }
  if (lora) module.lora = module.register_module("lora", Lora(*lora, parts));
}

template <typename Module>
void register_members(Module& module) {
  const auto& options = module.options;
  register_projections(module);
  if (options.alibi()) module.alibi = module.register_module("alibi", Alibi(options.num_heads()));
  if (options.sinks()) module.sinks = module.register_parameter("sinks", torch::zeros({options.num_heads()}));
  for (const auto& [name, shape] : options.tensors()) {
    module.tensors[name] = module.register_parameter("tensor_" + name, torch::zeros(shape));
  }
  if (const std::optional<NormType>& type = options.qk_norm()) {
    const auto norm = FusedNormOptions(head_dim_of(options)).norm_type(*type).eps(options.qk_norm_eps());
    module.q_norm = module.register_module("q_norm", FusedNorm(norm));
    module.k_norm = module.register_module("k_norm", FusedNorm(norm));
  }
  if (const std::optional<RotaryOptions>& rotary = options.rotary()) {
    module.rotary = module.register_module("rotary", RotaryEmbedding(head_dim_of(options), *rotary));
  }
  if (const std::optional<BlockSparseAttentionOptions>& sparse = options.sparse()) {
    TORCH_CHECK_VALUE(to_yaml(*sparse).dump() == to_yaml(BlockSparseAttentionOptions(*sparse).shared({})).dump(),
                      options.kType, ": `sparse` gives only a pattern and a block size; set the rest on this module");
    module.sparse = module.register_module("sparse", BlockSparseAttention(*sparse));
  }
}

/// One call of either module, as the fused functions take it.
class ModuleCall {
 public:
  template <typename Module>
  ModuleCall(Module& module, const at::Tensor& input, const at::Tensor& given_mask, const at::Tensor& memory,
             const BatchLayout& batch)
      : mask(given_mask.defined() ? given_mask : batch.mask),
        options(modules::call_options<FusedAttentionFuncOptions>(module)),
        check_(module.options.kType),
        members_(module) {
    check_.floats("input", input);
    check_(input.dim() == 2 || input.dim() == 3, "input must be [B, S, E] or [B * S, E], but is ", input.sizes());
    check_(!given_mask.defined() || !batch.mask.defined(), "both the call and its BatchLayout have a mask");
    check_(!batch.cache || !batch.split.attend, "a KV cache excludes context parallelism");
    options.num_kv_heads(module.options.num_kv_heads()).memory(memory);
    options.cu_seqlens(batch.cu_seqlens).max_seqlen(batch.max_seqlen);
    if (batch.key_lengths.defined()) options.key_lengths(batch.key_lengths);
    if (members_.sinks.defined()) options.sinks(members_.sinks);
    if (members_.alibi) options.alibi_slopes(members_.alibi->slopes);
    for (const auto& [name, tensor] : members_.tensors) options.tensor(name, tensor);
    for (const auto& [name, tensor] : batch.tensors) options.tensor(name, tensor);
    if (batch.keep_cache) options.keep_cache(batch.keep_cache);
    add_weights();

    // A flat input's mask says how long its sequences are.
    const bool is_flat = input.dim() == 2 && !batch.cu_seqlens.defined() && mask.defined() && mask.dim() == 4;
    const at::IntArrayRef tokens = is_flat ? mask.sizes().slice(3) : input.sizes().slice(0, input.dim() - 1);
    add_rotary(batch, tokens, input.device());
    if (members_.sparse) add_layout(batch, module.options.num_heads(), tokens.back(), input.device());
    if (batch.cache) add_cache(*batch.cache);
    if (batch.split.attend) add_split(batch.split);
  }

  /// Applies the output projection, if there is one.
  [[nodiscard]] at::Tensor project(const at::Tensor& context) const {
    return members_.out ? fused_linear(context, modules::weights_of(members_.out, members_.lora, "out")) : context;
  }

  at::Tensor mask;
  LinearWeights qkv;
  FusedAttentionFuncOptions options;

 private:
  void add_weights() {
    qkv = modules::weights_of(members_.qkv ? members_.qkv : members_.q, members_.lora, "qkv");
    options.lora(qkv.lora);
    if (members_.kv) options.memory_weights(modules::weights_of(members_.kv, members_.lora, "kv"));
    if (!members_.q_norm) return;
    options.query_norm_weight(members_.q_norm->weight).key_norm_weight(members_.k_norm->weight);
    options.qk_norm_type(members_.q_norm->options.norm_type()).qk_norm_eps(members_.q_norm->options.eps());
  }

  void add_rotary(const BatchLayout& batch, at::IntArrayRef tokens, at::Device device) {
    const RotaryEmbedding& own = members_.rotary;
    if (batch.rotary.cos.defined() || batch.rotary.sin.defined()) {
      check_(!own || own->options.interleaved() == batch.rotary.interleaved,
             "its rotary option and the BatchLayout's tables differ in `interleaved`");
      options.rotary(batch.rotary);
    } else if (own) {
      options.rotary(own->tables_of(batch, tokens, device));
    }
  }

  void add_layout(const BatchLayout& batch, int64_t heads, int64_t tokens, at::Device device) {
    const at::Tensor& memory = options.memory();
    const int64_t queries = batch.cache ? batch.cache->capacity() : tokens * batch.split.parts;
    const int64_t keys = memory.defined() ? memory.size(-2) * batch.split.parts : queries;
    const BlockSparseAttentionOptions& sparse = members_.sparse->options;
    check_(
        !options.bottom_right() || queries == keys || !sparse.pattern().serves_any_length(),
        "`sparse` counts its rows from the first key, so with bottom_right it needs as many queries as keys, but has ",
        queries, " and ", keys, "; decode with a KvCache");
    options.layout(members_.sparse->layout_for(heads, queries, keys, device, options.shared()));
    options.block_size(sparse.block_size());
  }

  void add_cache(const modules::CacheStep& cache) {
    const void* const layer = &members_;
    const at::Tensor memory = options.memory();
    const at::Tensor layout = std::exchange(options.layout(), {});
    const at::Tensor shown = layout.defined() ? cache.mask_of(layout, options.block_size()) : layout;
    check_(!shown.defined() || (!mask.defined() && !memory.defined()),
           "with a KV cache, `sparse` excludes a mask and a memory");
    if (shown.defined()) mask = shown;
    if (memory.defined() && cache.has_memory_of(layer)) options.memory(memory.slice(-2, 0, 0));
    options.attend(std::bind_front(
        memory.defined() ? &modules::CacheStep::attend_to_memory : &modules::CacheStep::attend, &cache, layer));
  }

  void add_split(const SequenceSplit& split) {
    options.attend([&split, layout = std::exchange(options.layout(), {}),
                    size = options.block_size()](const auto&... call) { return split.attend(call..., layout, size); });
  }

  autograd::Checks check_;
  AttentionMembers& members_;
};

FusedAttentionOutputs with_weights_of(ModuleCall call, const at::Tensor& input, int64_t heads,
                                      const at::Tensor& norm_weight = {}, const at::Tensor& norm_bias = {}) {
  FusedAttentionOutputs outputs = fused_attention_with_weights(
      input, {call.qkv.weight, call.qkv.bias, norm_weight, norm_bias}, heads, call.mask, call.options.backend("auto"));
  outputs.context = call.project(outputs.context);
  return outputs;
}

}  // namespace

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
  const ModuleCall call(*this, input, mask, memory, batch);
  return call.project(
      fused_attention(input, call.qkv.weight, call.qkv.bias, options.num_heads(), call.mask, call.options));
}

FusedAttentionOutputs FusedAttentionImpl::forward_with_weights(const at::Tensor& input, const at::Tensor& mask,
                                                               const at::Tensor& memory, const BatchLayout& batch) {
  return with_weights_of({*this, input, mask, memory, batch}, input, options.num_heads());
}

FusedAttentionWithLayerNormImpl::FusedAttentionWithLayerNormImpl(FusedAttentionWithLayerNormOptions settings)
    : options(std::move(settings)) {
  FusedAttentionWithLayerNormImpl::reset();
}

void FusedAttentionWithLayerNormImpl::reset() {
  modules::validate(options);
  const int64_t width = options.embed_dim();
  if (options.norm_type() == NormType::kLayer) {
    norm = register_module("norm", torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}).eps(options.eps())));
  } else {
    rms_norm =
        register_module("norm", FusedNorm(FusedNormOptions(width).norm_type(options.norm_type()).eps(options.eps())));
  }
  register_members(*this);
}

void FusedAttentionWithLayerNormImpl::pretty_print(std::ostream& stream) const { modules::print(stream, options); }

std::tuple<at::Tensor, at::Tensor> FusedAttentionWithLayerNormImpl::forward(const at::Tensor& input,
                                                                            const at::Tensor& mask,
                                                                            const at::Tensor& memory,
                                                                            const BatchLayout& batch) {
  ModuleCall call(*this, input, mask, memory, batch);
  const auto [context, normed] = fused_attention_with_layer_norm(
      input, norm ? norm->weight : rms_norm->weight, norm ? norm->bias : at::Tensor(), call.qkv.weight, call.qkv.bias,
      options.num_heads(), call.mask, call.options.norm_type(options.norm_type()).eps(options.eps()));
  return {call.project(context), normed};
}

at::Tensor FusedAttentionWithLayerNormImpl::forward_pre_norm(Residual& residual, const at::Tensor& mask,
                                                             const at::Tensor& memory, const BatchLayout& batch) {
  const ModuleCall call(*this, residual.stream, mask, memory, batch);
  const NormWeights weights{norm ? norm->weight : rms_norm->weight, norm ? norm->bias : at::Tensor(),
                            options.norm_type(), options.eps()};
  const ResidualNormOutputs outputs = fused_residual_norm(residual, weights, NormedForms::kForProjection);
  residual = {outputs.sum};
  return call.project(fused_attention(outputs.for_projection, call.qkv.weight, call.qkv.bias, options.num_heads(),
                                      call.mask, call.options));
}

FusedAttentionOutputs FusedAttentionWithLayerNormImpl::forward_with_weights(const at::Tensor& input,
                                                                            const at::Tensor& mask,
                                                                            const at::Tensor& memory,
                                                                            const BatchLayout& batch) {
  ModuleCall call(*this, input, mask, memory, batch);
  call.options.norm_type(options.norm_type()).eps(options.eps());
  return with_weights_of(call, input, options.num_heads(), norm ? norm->weight : rms_norm->weight,
                         norm ? norm->bias : at::Tensor());
}

}  // namespace heddle
