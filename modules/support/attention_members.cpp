#include <heddle/modules/factory.h>
#include <heddle/modules/support/attention_members.h>
#include <torch/types.h>

#include <algorithm>

namespace heddle::modules {
namespace {

int64_t head_dim_of(const ProjectionSettings& options) {
  return options.head_dim.value_or(options.embed_dim / options.num_heads);
}

void register_projections(torch::nn::Module& owner, AttentionMembers& members, const ProjectionSettings& options) {
  const int64_t width = options.embed_dim;
  const int64_t queries = options.num_heads * head_dim_of(options);
  const int64_t keys = options.num_kv_heads.value_or(options.num_heads) * head_dim_of(options);
  const std::optional<LoraOptions>& lora = options.lora;
  std::vector<FusedLinear> layers;
  const auto linear = [&](const char* name, int64_t inputs, const std::vector<LinearPart>& parts, bool bias) {
    const FusedLinear layer(FusedLinearOptions(inputs, parts).bias(bias).placement(options.placement));
    return layers.emplace_back(owner.register_module(name, layer));
  };
  const LinearPart of_queries{"q", options.output_gate ? 2 * queries : queries};
  std::vector<LinearPart> parts{{"k", keys}, {"v", keys}};
  if (options.keys_as_values) parts.pop_back();
  if (const std::optional<int64_t> memory_dim = options.memory_dim; memory_dim || options.keys_from) {
    members.q = linear("q", width, {of_queries}, options.bias);
    if (memory_dim) members.kv = linear("kv", *memory_dim, parts, options.bias);
  } else if (lora && std::ranges::count(lora->targets().value_or(std::vector<std::string>()), "qkv") > 0) {
    members.qkv = linear("qkv", width, {{"qkv", of_queries.rows + (std::ssize(parts) * keys)}}, options.bias);
  } else {
    parts.insert(parts.begin(), of_queries);
    members.qkv = linear("qkv", width, parts, options.bias);
  }
  if (options.output_projection) {
    members.out = linear("out", queries, {{"out", width}}, options.output_bias.value_or(options.bias));
  }
  if (lora) owner.register_module("lora", add_lora(*lora, layers));
}

}  // namespace

void register_members(torch::nn::Module& owner, AttentionMembers& members, const ProjectionSettings& options,
                      const char* module_type) {
  register_projections(owner, members, options);
  if (options.alibi) members.alibi = owner.register_module("alibi", Alibi(options.num_heads));
  if (options.sinks) members.sinks = owner.register_parameter("sinks", torch::zeros({options.num_heads}));
  for (const auto& [name, shape] : options.tensors) {
    members.tensors[name] = owner.register_parameter("tensor_" + name, torch::zeros(shape));
  }
  if (const std::optional<NormType>& type = options.qk_norm) {
    const auto norm = [&](const char* name, int64_t heads) {
      const int64_t width = head_dim_of(options) * (options.qk_norm_across_heads ? heads : 1);
      return owner.register_module(name, FusedNorm(FusedNormOptions(width).norm_type(*type).eps(options.qk_norm_eps)));
    };
    members.q_norm = norm("q_norm", options.num_heads);
    if (!options.keys_from) members.k_norm = norm("k_norm", options.num_kv_heads.value_or(options.num_heads));
  }
  if (const std::optional<RotaryOptions>& rotary = options.rotary) {
    members.rotary = owner.register_module("rotary", RotaryEmbedding(head_dim_of(options), *rotary));
  }
  if (const std::optional<BlockSparseAttentionOptions>& sparse = options.sparse) {
    TORCH_CHECK_VALUE(to_yaml(*sparse).dump() == to_yaml(BlockSparseAttentionOptions(*sparse).shared({})).dump(),
                      module_type, ": `sparse` gives only a pattern and a block size; set the rest on this module");
    members.sparse = owner.register_module("sparse", BlockSparseAttention(*sparse));
  }
}

}  // namespace heddle::modules
