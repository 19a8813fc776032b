#include <ATen/ops/arange.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/fused_attention.h>
#include <heddle/autograd/layers/steps.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/attention/projected.h>

namespace heddle {
namespace autograd {
namespace {

using backends::ProjectedAttention;

const FusedOperation<ProjectedAttention> kProjectedAttention("_fused_attention_forward", "_fused_attention_backward");

// Returns [B, S, E], from that or from [B * S, E]. Packed sequences are one batch entry.
at::Tensor as_batch(const Checks& check, const at::Tensor& input, const at::Tensor& mask,
                    const FusedAttentionFuncOptions& options) {
  check(input.dim() == 2 || input.dim() == 3, "input must be [B, S, E] or [B * S, E], but is ", input.sym_sizes());
  if (options.cu_seqlens().defined()) return input.flatten(0, -2).unsqueeze(0);
  if (input.dim() == 3) return input;
  check(mask.defined() && mask.dim() == 4 && !options.memory().defined(),
        "an input of [B * S, E] = ", input.sym_sizes(),
        " needs a 4-D mask [B, ., ., S] to give B and S, and no memory; or pass it as [B, S, E]");
  check(mask.sym_size(0) * mask.sym_size(3) == input.sym_size(0), "the mask ", mask.sym_sizes(),
        " gives B * S = ", mask.sym_size(0), " * ", mask.sym_size(3), ", but input has ", input.sym_size(0), " rows");
  return input.unflatten_symint(0, {mask.sym_size(0), mask.sym_size(3)});
}

// Cuts a projection to Q, K and V into one to the first `rows`, and one to the others.
std::array<LinearWeights, 2> split_rows(const LinearWeights& all, const c10::SymInt& rows) {
  std::array parts{all, all};
  const auto split = [&](const at::Tensor& tensor, at::Tensor& first, at::Tensor& second) {
    if (!tensor.defined()) return;
    const std::vector<at::Tensor> both = tensor.split_with_sizes_symint({rows, tensor.sym_size(0) - rows});
    first = both[0];
    second = both[1];
  };
  split(all.weight, parts[0].weight, parts[1].weight);
  split(all.bias, parts[0].bias, parts[1].bias);
  split(all.lora.up, parts[0].lora.up, parts[1].lora.up);
  return parts;
}

// `like` has the shape and the type that the input has when it is projected.
void add_projections(const Checks& check, const at::Tensor& like, LinearWeights of_input,
                     const FusedAttentionFuncOptions& options, ProjectedAttention::Call& call) {
  const int64_t heads = call.heads;
  const int64_t key_heads = call.key_heads;
  check(heads > 0, "num_heads must be positive, but is ", heads);
  check(key_heads > 0 && heads % key_heads == 0, "num_kv_heads must divide num_heads = ", heads, ", but is ",
        key_heads);
  LinearWeights of_memory = options.memory_weights();
  const bool is_packed = !of_memory.weight.defined();
  check(is_packed || options.memory().defined(), "the keys and values have a projection of their own, but no memory");
  const at::Tensor weight = of_input.weight;
  check.floats("qkv_weight", weight);
  check(weight.dim() == 2 && weight.sym_size(1) == like.sym_size(2),
        "qkv_weight must be [(H + 2 * Hkv) * D, E] with E = ", like.sym_size(2), ", but is ", weight.sym_sizes());
  const int64_t all_heads = is_packed ? heads + (2 * key_heads) : heads;
  check(weight.sym_size(0) > 0 && weight.sym_size(0) % all_heads == 0, "qkv_weight's ", weight.sym_size(0),
        " rows do not divide into ", heads, " query heads",
        is_packed ? c10::str(" and twice ", key_heads, " key heads") : "");
  const c10::SymInt head_dim = weight.sym_size(0) / all_heads;

  if (options.memory().defined()) {
    call.memory = autocast(options.memory());
    check.same_kind("memory", call.memory, "input", like);
    const c10::SymInt width = is_packed ? like.sym_size(2) : of_memory.weight.sym_size(-1);
    check(call.memory.dim() == 3 && call.memory.sym_size(0) == like.sym_size(0) && call.memory.sym_size(2) == width,
          "memory must be [B, Sk, E] = [", like.sym_size(0), ", Sk, ", width, "], but is ", call.memory.sym_sizes());
    if (is_packed) {
      if (of_input.bias.defined())
        check.float_vector("qkv_bias", of_input.bias, weight.sym_size(0), "qkv_weight", weight);
      std::tie(of_input, of_memory) = std::tuple_cat(split_rows(of_input, heads * head_dim));
    }
    const auto projection = checked_projection(check, is_packed ? "qkv_" : "memory_weights.", call.memory, of_memory);
    check(of_memory.weight.sym_size(0) == 2 * key_heads * head_dim,
          "memory_weights.weight must have 2 * Hkv * D = ", 2 * key_heads * head_dim, " rows, but is ",
          of_memory.weight.sym_sizes());
    call.kv = projection.linear;
    call.of_memory = static_cast<const backends::Projection::Settings&>(projection);
  }
  const auto projection = checked_projection(check, "qkv_", like, of_input);
  call.qkv = projection.linear;
  call.of_input = static_cast<const backends::Projection::Settings&>(projection);
}

// `query` stands in for Q.
void add_rotary(const Checks& check, const at::Tensor& query, const FusedAttentionFuncOptions& options,
                ProjectedAttention::Call& call) {
  call.query_norm = options.query_norm_weight();
  call.key_norm = options.key_norm_weight();
  if (call.query_norm.defined() || call.key_norm.defined()) {
    check.float_vector("query_norm_weight", call.query_norm, query.sym_size(3), "input", query);
    check.float_vector("key_norm_weight", call.key_norm, query.sym_size(3), "input", query);
  }
  RotaryTables tables = options.rotary();
  check(!tables.cos.defined() || !call.memory.defined(),
        "rotary positions exclude a memory, whose own positions they lack; to decode, use a KvCache");
  for (at::Tensor* table : {&tables.cos, &tables.sin}) {
    if (options.cu_seqlens().defined() && table->defined() && table->dim() == 3) *table = table->flatten(0, 1);
  }
  call.rotary = checked_rotary(check, query, tables, options.qk_norm_type(), options.qk_norm_eps());
}

// Attention is checked and planned on stand-ins that have the sizes of Q and K.
void add_attention(const Checks& check, const at::Tensor& query, const at::Tensor& key, const at::Tensor& mask,
                   const FusedAttentionFuncOptions& options, ProjectedAttention::Call& call) {
  const bool is_packed = options.cu_seqlens().defined();
  check(!is_packed || (!mask.defined() && !options.key_lengths().defined() && !call.memory.defined() &&
                       !options.layout().defined()),
        "packed sequences exclude a mask, key_lengths, a memory and a block layout");
  CheckedCall checked{check_merged_heads(check, query, key, key, mask, options.shared(), /*enable_gqa=*/true),
                      {query.sym_size(0), query.sym_size(1)}};
  if (options.layout().defined()) add_layout(check, options.layout(), options.block_size(), checked);
  if (is_packed) {
    check(options.max_seqlen() > 0, "cu_seqlens needs a positive max_seqlen, but it is ", options.max_seqlen());
    add_packing(check, options.cu_seqlens(), options.cu_seqlens(), options.max_seqlen(), options.max_seqlen(),
                checked.call);
  }
  const AttentionCall attention = plan_attention(check, checked.call);
  call.mask = attention.mask;
  call.sinks = attention.sinks;
  call.tables = attention.tables;
  call.attention = static_cast<const AttentionSettings&>(attention);
}

// The memory's rows past `key_lengths` get a gradient of 0. Their product with it is still part of the weight's.
void clear_hidden_memory(const at::Tensor& key_lengths, ProjectedAttention::Call& call) {
  if (!call.memory.defined() || !key_lengths.defined() || !c10::GradMode::is_enabled()) return;
  const at::Tensor places = at::arange(call.memory.sym_size(1), call.memory.options().dtype(at::kLong));
  call.memory = call.memory.masked_fill(places.ge(key_lengths.to(places.device()).unsqueeze(-1)).unsqueeze(-1), 0);
}

ProjectedAttention::Outputs run_in_steps(const Checks& check, const ProjectedAttention::Call& call,
                                         const at::Tensor& mask, const FusedAttentionFuncOptions& options) {
  check(!options.cu_seqlens().defined() && !options.layout().defined(),
        "a KV cache, context parallelism or another `attend` excludes packed sequences and a block layout");
  const auto attend = [&](const AttentionCall& heads) {
    const at::Tensor by_head = mask.defined() && mask.dim() == 3 ? mask.unsqueeze(1) : mask;
    return AttentionResult{options.attend()(heads.query, heads.key, heads.value, by_head, options.shared())};
  };
  return ProjectedAttention::compose(call, {run_norm, run_projection, run_rotary, attend});
}

FusedAttentionOutputs check_and_run(const Checks& check, const at::Tensor& input, const FusedAttentionWeights& weights,
                                    int64_t heads, const std::optional<at::Tensor>& given_mask,
                                    const FusedAttentionFuncOptions& options) {
  check.floats("input", input);
  const at::Tensor mask = given_mask.value_or(at::Tensor());
  const bool has_norm = weights.norm_weight.defined();
  ProjectedAttention::Call call{
      {as_batch(check, has_norm ? input : autocast(input), mask, options), weights.norm_weight, weights.norm_bias},
      {heads, options.num_kv_heads().value_or(heads)}};
  if (has_norm) {
    const auto norm = checked_norm(check, "norm_", {call.input, call.norm_weight, call.norm_bias}, options.norm_type(),
                                   options.eps(), /*narrows=*/true);
    call.norm = static_cast<const backends::Norm::Settings&>(norm);
  }
  // This one number has the type that the projection reads.
  const at::Tensor projected = input.new_empty({}, autocast_type(input));
  add_projections(check, projected.expand_symint(call.input.sym_sizes()),
                  {weights.qkv_weight, weights.qkv_bias, options.lora()}, options, call);

  const auto stand_in = [&](const at::Tensor& source, int64_t count) {
    return projected.expand_symint({source.sym_size(0), count, source.sym_size(1), call.head_dim()});
  };
  const at::Tensor query = stand_in(call.input, heads);
  add_rotary(check, query, options, call);
  if (!options.attend()) {
    add_attention(check, query, stand_in(call.memory.defined() ? call.memory : call.input, call.key_heads), mask,
                  options, call);
    clear_hidden_memory(options.key_lengths(), call);
  }
  const auto outputs = options.attend() ? run_in_steps(check, call, mask, options) : kProjectedAttention(call);

  const auto shaped_as_input = [&](const at::Tensor& result) {
    if (!result.defined() || (input.dim() == 3 && !options.cu_seqlens().defined())) return result;
    return result.flatten(0, 1).unflatten_symint(0, input.sym_sizes().slice(0, input.dim() - 1));
  };
  return {shaped_as_input(outputs.context), shaped_as_input(outputs.normed.output), outputs.probabilities,
          outputs.dropout_mask};
}

}  // namespace
}  // namespace autograd

at::Tensor fused_attention(const at::Tensor& input, const at::Tensor& qkv_weight,
                           const std::optional<at::Tensor>& qkv_bias, int64_t num_heads,
                           const std::optional<at::Tensor>& mask, const FusedAttentionFuncOptions& options) {
  return autograd::check_and_run(autograd::Checks("fused_attention"), input,
                                 {qkv_weight, qkv_bias.value_or(at::Tensor())}, num_heads, mask, options)
      .context;
}

std::tuple<at::Tensor, at::Tensor> fused_attention_with_layer_norm(
    const at::Tensor& input, const at::Tensor& norm_weight, const at::Tensor& norm_bias, const at::Tensor& qkv_weight,
    const std::optional<at::Tensor>& qkv_bias, int64_t num_heads, const std::optional<at::Tensor>& mask,
    const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_layer_norm");
  check.defined("norm_weight", norm_weight);
  const FusedAttentionOutputs result = autograd::check_and_run(
      check, input, {qkv_weight, qkv_bias.value_or(at::Tensor()), norm_weight, norm_bias}, num_heads, mask, options);
  return {result.context, result.normed};
}

FusedAttentionOutputs fused_attention_with_weights(const at::Tensor& input, const FusedAttentionWeights& weights,
                                                   int64_t num_heads, const std::optional<at::Tensor>& mask,
                                                   const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_weights");
  if (weights.norm_bias.defined()) check.defined("norm_weight", weights.norm_weight);
  check(!options.attend(), "a KV cache, context parallelism or another `attend` returns no probabilities");
  FusedAttentionOutputs outputs = autograd::check_and_run(
      check, input, weights, num_heads, mask,
      FusedAttentionFuncOptions(options).shared(autograd::with_weights(check, options.shared())));
  outputs.dropout_mask = autograd::dropout_mask_or_ones(outputs.dropout_mask, outputs.probabilities);
  return outputs;
}

}  // namespace heddle
