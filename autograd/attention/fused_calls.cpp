#include <ATen/ops/arange.h>
#include <c10/core/GradMode.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/fused_calls.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/attention/separate_heads.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/support/autocast.h>

namespace heddle::autograd {
namespace {

using backends::QkvLayout;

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
  parts[0].lora.blocks = parts[1].lora.blocks = 1;  // Some rows of a block-diagonal matrix are no such matrix.
  return parts;
}

// `like` has the shape and the type that the input has when it is projected.
void add_projections(const Checks& check, const at::Tensor& like, LinearWeights of_input,
                     const FusedAttentionFuncOptions& options, FusedCalls& calls) {
  const QkvLayout& packing = calls.attention.packing;
  const int64_t heads = packing.heads;
  const int64_t key_heads = packing.key_heads;
  check(heads > 0, "num_heads must be positive, but is ", heads);
  check(key_heads > 0 && heads % key_heads == 0, "num_kv_heads must divide num_heads = ", heads, ", but is ",
        key_heads);
  LinearWeights of_memory = options.memory_weights();
  const bool is_packed = !of_memory.weight.defined();
  check(is_packed || options.memory().defined(), "the keys and values have a projection of their own, but no memory");
  const at::Tensor weight = of_input.weight;
  const bool is_float = of_input.format == WeightFormat::kFloat;
  is_float ? check.floats("qkv_weight", weight) : check.defined("qkv_weight", weight);
  check(weight.dim() == 2 && (!is_float || weight.sym_size(1) == like.sym_size(2)),
        "qkv_weight must be [(H + 2 * Hkv) * D, E] with E = ", like.sym_size(2), ", but is ", weight.sym_sizes());
  const int64_t all_heads = packing.query_width() + (is_packed ? packing.key_width() : 0);
  check(weight.sym_size(0) > 0 && weight.sym_size(0) % all_heads == 0, "qkv_weight's ", weight.sym_size(0),
        " rows do not divide into ", heads, " query heads", packing.is_gated ? " with their gates" : "",
        is_packed && packing.key_parts > 0
            ? c10::str(packing.key_parts == 2 ? " and twice " : " and ", key_heads, " key heads")
            : "");
  calls.head_dim = weight.sym_size(0) / all_heads;

  if (options.memory().defined()) {
    const at::Tensor memory = autocast(options.memory());
    check.same_kind("memory", memory, "input", like);
    check(is_packed || of_memory.weight.dim() == 2, "memory_weights.weight must be a matrix");
    const c10::SymInt width =
        is_packed ? like.sym_size(2) : backends::gemm::Operand(of_memory.weight, {}, of_memory.format).size(1);
    check(memory.dim() == 3 && memory.sym_size(0) == like.sym_size(0) && memory.sym_size(2) == width,
          "memory must be [B, Sk, E] = [", like.sym_size(0), ", Sk, ", width, "], but is ", memory.sym_sizes());
    if (is_packed) {
      check(is_float, "a quantized qkv_weight cannot be cut into Q and KV for a memory; set memory_dim");
      if (of_input.bias.defined())
        check.float_vector("qkv_bias", of_input.bias, weight.sym_size(0), "qkv_weight", weight);
      std::tie(of_input, of_memory) = std::tuple_cat(split_rows(of_input, packing.query_width() * calls.head_dim));
    }
    calls.of_memory = {memory, checked_linear(check, is_packed ? "qkv_" : "memory_weights.", memory, of_memory)};
    check(of_memory.weight.sym_size(0) == packing.key_width() * calls.head_dim, "memory_weights.weight must have ",
          packing.key_parts, " * Hkv * D = ", packing.key_width() * calls.head_dim, " rows, but is ",
          of_memory.weight.sym_sizes());
  }
  calls.projection.layer = checked_linear(check, "qkv_", like, of_input);
}

// `query` stands in for Q. The projection rotates Q and K in place, unless QK-norm comes first, gates lie between them
// or K is also V. Then `qk_norm` does.
void add_rotary(const Checks& check, const at::Tensor& query, const FusedAttentionFuncOptions& options,
                FusedCalls& calls) {
  backends::QkvAttention::Call& call = calls.attention;
  const QkvLayout& packing = call.packing;
  call.query_norm = options.query_norm_weight();
  call.key_norm = options.key_norm_weight();
  if (call.query_norm.defined() || call.key_norm.defined()) {
    const auto width = [&](int64_t heads) { return query.sym_size(3) * (options.qk_norm_across_heads() ? heads : 1); };
    check.float_vector("query_norm_weight", call.query_norm, width(packing.heads), "input", query);
    if (packing.key_parts > 0)
      check.float_vector("key_norm_weight", call.key_norm, width(packing.key_heads), "input", query);
  }
  RotaryTables tables = options.rotary();
  check(!tables.cos.defined() || !calls.has_memory(),
        "rotary positions exclude a memory, whose own positions they lack; to decode, use a KvCache");
  for (at::Tensor* table : {&tables.cos, &tables.sin}) {
    if (options.cu_seqlens().defined() && table->defined() && table->dim() == 3) *table = table->flatten(0, 1);
  }
  const bool is_in_place = !call.query_norm.defined() && !packing.is_gated && packing.key_parts == 2;
  (is_in_place ? calls.projection.rotary : call.qk_norm) =
      checked_rotary(check, query, tables, options.qk_norm_type(), options.qk_norm_eps());
}

void add_attention(const AttentionCall& attention, backends::QkvAttention::Call& call) {
  call.mask = attention.mask;
  call.sinks = attention.sinks;
  call.tables = attention.tables;
  call.attention = static_cast<const AttentionSettings&>(attention);
}

// The memory's rows past `key_lengths` get a gradient of 0. Their product with it is still part of the weight's.
void clear_hidden_memory(const at::Tensor& key_lengths, at::Tensor& memory) {
  if (!memory.defined() || !key_lengths.defined() || !c10::GradMode::is_enabled()) return;
  const at::Tensor places = at::arange(memory.sym_size(1), memory.options().dtype(at::kLong));
  memory = memory.masked_fill(places.ge(key_lengths.to(places.device()).unsqueeze(-1)).unsqueeze(-1), 0);
}

}  // namespace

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

AttentionCall checked_attention(const Checks& check, const backends::QkvHeads& heads, const at::Tensor& mask,
                                const FusedAttentionFuncOptions& options) {
  const bool is_packed = options.cu_seqlens().defined();
  check(!is_packed || (!mask.defined() && !options.key_lengths().defined() && !options.memory().defined() &&
                       !options.layout().defined()),
        "packed sequences exclude a mask, key_lengths, a memory and a block layout");
  CheckedCall checked{
      check_merged_heads(check, heads.query, heads.key, heads.value, mask, options.shared(), /*enable_gqa=*/true),
      {heads.query.sym_size(0), heads.query.sym_size(1)}};
  if (options.layout().defined()) add_layout(check, options.layout(), options.block_size(), checked);
  if (is_packed) {
    check(options.max_seqlen() > 0, "cu_seqlens needs a positive max_seqlen, but it is ", options.max_seqlen());
    add_packing(check, options.cu_seqlens(), options.cu_seqlens(), options.max_seqlen(), options.max_seqlen(),
                checked.call);
  }
  return checked.call;
}

FusedCalls checked_calls(const Checks& check, const FusedAttentionArguments& arguments,
                         const FusedAttentionFuncOptions& options) {
  const auto& [input, qkv, heads, mask, norm_weight, norm_bias, attend, earlier_key, earlier_value, share_keys,
               pending_norm, out] = arguments;
  check.floats("input", input);
  const int64_t key_heads = options.num_kv_heads().value_or(heads);
  const at::Tensor tokens = as_batch(check, norm_weight.defined() ? input : autocast(input), mask, options);
  check(!options.memory().defined() || (!earlier_key.defined() && !share_keys),
        "keys that layers share cannot come from a memory");
  const int64_t own_key_parts = options.keys_as_values() ? 1 : 2;
  const QkvLayout packing{heads, key_heads, options.output_gate(), earlier_key.defined() ? 0 : own_key_parts};
  FusedCalls calls{.projection = {{tokens, norm_weight, norm_bias}, {heads, key_heads}}, .attention = {{}, {packing}}};
  if (norm_weight.defined()) {
    const auto norm = checked_norm(check, "norm_", {tokens, norm_weight, norm_bias}, options.norm_type(), options.eps(),
                                   /*rounds=*/true);
    calls.projection.norm = static_cast<const backends::Norm::Settings&>(norm);
  }
  // A single number in the type that the projection reads, from which the stand-ins are expanded.
  const at::Tensor projected = input.new_empty({}, autocast_type(input));
  add_projections(check, projected.expand_symint(tokens.sym_sizes()), qkv, options, calls);
  if (norm_weight.defined()) calls.projection.norm.ask_for(calls.projection.layer.input_forms());

  const auto stand_in = [&](const at::Tensor& source, int64_t count) {
    return projected.expand_symint({source.sym_size(0), count, source.sym_size(1), calls.head_dim});
  };
  const at::Tensor query = stand_in(tokens, heads);
  add_rotary(check, query, options, calls);
  if (attend) {
    check(!options.cu_seqlens().defined() && !options.layout().defined(),
          "a KV cache or context parallelism excludes packed sequences and a block layout");
    return calls;
  }
  if (!needs_separate_heads(arguments, options)) {
    // Attention is checked and planned on stand-ins that have the sizes of Q and K.
    const at::Tensor key = stand_in(calls.has_memory() ? calls.of_memory.input : tokens, key_heads);
    add_attention(plan_attention(check, checked_attention(check, {query, key, key}, mask, options)), calls.attention);
  }
  clear_hidden_memory(options.key_lengths(), calls.of_memory.input);
  return calls;
}

}  // namespace heddle::autograd
