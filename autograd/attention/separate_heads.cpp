#include <heddle/autograd/attention/separate_heads.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/core/attention/heads.h>

namespace heddle::autograd {
namespace {

at::Tensor normed_and_rotated(const Checks& check, backends::Rotary::Call call,
                              const FusedAttentionFuncOptions& options) {
  if (call.weight.defined() && options.qk_norm_across_heads()) {
    const auto norm = checked_norm(check, "QK-norm's ", {merge_heads(call.input), std::exchange(call.weight, {})},
                                   options.qk_norm_type(), options.qk_norm_eps(), /*rounds=*/false);
    call.input = split_heads(run_norm(norm).output, call.input.sym_size(1));
  }
  return call.is_needed() ? run_rotary(call).output : call.input;
}

void check_earlier_heads(const Checks& check, std::string_view name, const at::Tensor& earlier, const at::Tensor& query,
                         int64_t key_heads) {
  check.same_kind(name, earlier, "the queries", query);
  std::vector<c10::SymInt> sizes = query.sym_sizes().vec();
  sizes[1] = key_heads;
  check(earlier.sym_sizes() == c10::SymIntArrayRef(sizes), name,
        " must be [B, Hkv, S, D] = ", c10::SymIntArrayRef(sizes), ", but are ", earlier.sym_sizes());
}

}  // namespace

bool needs_separate_heads(const FusedAttentionArguments& arguments, const FusedAttentionFuncOptions& options) {
  return arguments.attend || arguments.earlier_key.defined() || arguments.share_keys || options.keys_as_values() ||
         options.value_norm() || options.qk_norm_across_heads();
}

backends::QkvHeads separate_heads(const Checks& check, const backends::QkvAttention::Call& call,
                                  const FusedAttentionArguments& arguments, const FusedAttentionFuncOptions& options) {
  backends::QkvHeads heads = call.packing.split(call.qkv, call.kv);
  heads.query = normed_and_rotated(check, {{heads.query, call.query_norm}, call.qk_norm}, options);
  if (arguments.earlier_key.defined()) {
    check_earlier_heads(check, "the earlier layer's keys", arguments.earlier_key, heads.query, call.packing.key_heads);
    check_earlier_heads(check, "the earlier layer's values", arguments.earlier_value, heads.query,
                        call.packing.key_heads);
    return {heads.query, arguments.earlier_key, arguments.earlier_value, heads.gate};
  }
  heads.key = normed_and_rotated(check, {{heads.key, call.key_norm}, call.qk_norm}, options);
  if (options.value_norm()) {
    const at::Tensor ones = heads.value.new_ones_symint({heads.value.sym_size(3)}, at::kFloat);
    heads.value = run_rotary({{heads.value, ones}, {.epsilon = options.qk_norm_eps()}}).output;
  }
  return heads;
}

}  // namespace heddle::autograd
