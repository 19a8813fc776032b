#include <heddle/autograd/layers/names.h>
#include <heddle/core/expression/program.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/support/options.h>

namespace heddle {
namespace {

template <typename Options>
void describe_projections(yaml::Fields& fields, Options& options) {
  modules::describe_heads(fields, options.embed_dim(), options.num_heads(), "num_kv_heads", options.num_kv_heads(),
                          options.head_dim());
  modules::describe_size(fields, "memory_dim", options.memory_dim());
  fields.optional("bias", options.bias());
  fields.optional("output_projection", options.output_projection());
  fields.optional("output_bias", options.output_bias());
  fields.check(options.output_projection() || !options.output_bias(), "output_bias", "needs output_projection");
  fields.optional("output_gate", options.output_gate());
}

template <typename Options>
void describe_head_norms(yaml::Fields& fields, Options& options) {
  fields.choice("qk_norm", options.qk_norm(), autograd::kNormNames);
  fields.check(options.qk_norm() != NormType::kLayer, "qk_norm", "must be rms, zero_centered_rms or null");
  fields.optional("qk_norm_eps", options.qk_norm_eps());
  fields.check(options.qk_norm_eps() >= 0, "qk_norm_eps", "must not be negative");
  fields.optional("qk_norm_across_heads", options.qk_norm_across_heads());
  fields.check(options.qk_norm() || !options.qk_norm_across_heads(), "qk_norm_across_heads", "needs qk_norm");
  fields.optional("value_norm", options.value_norm());
}

template <typename Options>
void describe_key_sharing(yaml::Fields& fields, Options& options) {
  fields.optional("keys_as_values", options.keys_as_values());
  fields.optional("share_keys", options.share_keys());
  fields.check(!options.share_keys() || !options.memory_dim(), "share_keys", "cannot be combined with memory_dim");
  fields.optional("keys_from", options.keys_from());
  const bool makes_keys =
      options.memory_dim() || options.value_norm() || options.keys_as_values() || options.share_keys();
  fields.check(!options.keys_from() || !makes_keys, "keys_from",
               "takes an earlier module's keys and values as they are, so it cannot be combined with memory_dim, "
               "value_norm, keys_as_values or share_keys");
}

std::vector<int64_t> read_shape(const yaml::Node& list) {
  if (!expression::is_free_name(list.key())) list.fail("must be a word that expressions do not have already");
  if (list.kind() != yaml::Node::Kind::kList) list.fail("expected a list of sizes, such as [12, 257]");
  std::vector<int64_t> shape;
  int64_t room = 1 << 30;
  for (const yaml::Node& size : list.children()) {
    shape.push_back(size.as_integer());
    if (shape.back() < 1 || shape.back() > room) list.fail("its sizes must be positive, and give at most 2^30 entries");
    room /= shape.back();
  }
  return shape;
}

void describe_tensors(yaml::Fields& fields, TensorShapes& shapes) {
  yaml::Node map = shapes.empty() ? yaml::Node() : yaml::write([&](yaml::Fields& each) {
    for (auto& [name, shape] : shapes) each.optional(name, shape);
  });
  fields.optional("tensors", map);
  if (!fields.has("tensors")) return;
  if (map.kind() == yaml::Node::Kind::kList || map.kind() == yaml::Node::Kind::kScalar) {
    map.fail("must be a map from names to shapes, such as {table: [12, 257]}");
  }
  shapes.clear();
  for (const yaml::Node& list : map.children()) shapes[list.key()] = read_shape(list);
}

template <typename Options>
void describe_attention(yaml::Fields& fields, Options& options) {
  modules::describe_type(fields, Options::kType);
  describe_projections(fields, options);
  modules::describe_shared(fields, options.shared());
  fields.optional("alibi", options.alibi());
  fields.optional("sinks", options.sinks());
  describe_tensors(fields, options.tensors());
  describe_head_norms(fields, options);
  describe_key_sharing(fields, options);
  fields.optional_section("rotary", options.rotary());
  fields.check(!options.rotary() || !options.memory_dim(), "rotary", "is for self-attention, and excludes memory_dim");
  fields.optional_section("sparse", options.sparse(), describe_layout);
  fields.optional_section("lora", options.lora());
}

}  // namespace

void describe(yaml::Fields& fields, FusedAttentionOptions& options) { describe_attention(fields, options); }

void describe(yaml::Fields& fields, FusedAttentionWithLayerNormOptions& options) {
  describe_attention(fields, options);
  modules::describe_norm(fields, options.norm_type(), options.eps());
}

}  // namespace heddle
