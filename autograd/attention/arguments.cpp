#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/options.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/support/autocast.h>
#include <heddle/core/attention/blocks.h>

#include <algorithm>

namespace heddle::autograd {
namespace {

using Sizes = std::vector<c10::SymInt>;

void check_inputs(const Checks& check, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  check.floats("query", query);
  check.same_kind("key", key, "query", query);
  check.same_kind("value", value, "query", query);
  for (const auto& [name, tensor] : {std::pair{"query", query}, {"key", key}, {"value", value}}) {
    check(tensor.dim() >= 2, name, " must be [..., H, S, D], but is ", tensor.sym_sizes());
  }
  check(query.sym_size(-1) == key.sym_size(-1), "query and key must have the same head size, but are ",
        query.sym_sizes(), " and ", key.sym_sizes());
  check(key.sym_size(-2) == value.sym_size(-2), "key and value must have the same length, but are ", key.sym_sizes(),
        " and ", value.sym_sizes());
}

// The [..., H] that the inputs, all of one rank, broadcast to.
Sizes leading_sizes_of(const Checks& check, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                       bool enable_gqa) {
  Sizes sizes = query.sym_sizes().slice(0, query.dim() - 2).vec();
  for (const auto& [name, tensor] : {std::pair{"key", key}, {"value", value}}) {
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const c10::SymInt size = tensor.sym_size(static_cast<int64_t>(axis));
      if (size == sizes[axis] || size == 1) continue;
      if (sizes[axis] == 1) {
        sizes[axis] = size;
        continue;
      }
      check(axis + 1 == sizes.size(), "the batch axes of query ", query.sym_sizes(), ", key ", key.sym_sizes(),
            " and value ", value.sym_sizes(), " must broadcast");
      check(size > 0 && sizes[axis] % size == 0, "query has ", sizes[axis], " heads, which is no multiple of ", name,
            "'s ", size);
      check(enable_gqa, "query has ", sizes[axis], " heads and ", name, " has ", size,
            "; set enable_gqa for grouped heads");
    }
  }
  return sizes;
}

// [batch..., heads, n, m] as [B, heads, n, m], broadcast to the leading sizes but for its own head count.
at::Tensor with_one_batch_axis(at::Tensor tensor, Sizes sizes, const c10::SymInt& heads) {
  sizes.back() = heads;
  sizes.insert(sizes.end(), {tensor.sym_size(-2), tensor.sym_size(-1)});
  if (tensor.sym_sizes() != c10::SymIntArrayRef(sizes)) tensor = tensor.expand_symint(sizes);
  return tensor.dim() == 4 ? tensor : tensor.flatten(0, -4);
}

at::Tensor with_heads(const at::Tensor& tensor, const c10::SymInt& heads) {
  const c10::SymInt own = tensor.sym_size(-3);
  return own == heads || own == 1 ? tensor : tensor.repeat_interleave_symint(heads / own, -3);
}

}  // namespace

at::Tensor CheckedCall::restore(const at::Tensor& result) const {
  if (leading_sizes.size() == 2) return result;
  Sizes sizes = leading_sizes;
  sizes.insert(sizes.end(), result.sym_sizes().begin() + 2, result.sym_sizes().end());
  return result.view_symint(sizes);
}

CheckedCall check_attention(const Checks& check, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value, const at::Tensor& mask, const SharedOptions& options,
                            bool enable_gqa) {
  check_inputs(check, query, key, value);
  const int64_t rank = std::max({query.dim(), key.dim(), value.dim()});
  const auto widened = [&](const at::Tensor& tensor) { return with_rank(tensor, std::max<int64_t>(rank, 4)); };
  const at::Tensor keys = widened(key);
  const at::Tensor values = widened(value);
  const Sizes sizes = leading_sizes_of(check, widened(query), keys, values, enable_gqa);

  // Backends take one head count for keys and values.
  const bool shared = keys.sym_size(-3) == values.sym_size(-3);
  const c10::SymInt key_heads = shared ? keys.sym_size(-3) : sizes.back();
  CheckedCall checked{.call = {{.query = with_one_batch_axis(widened(query), sizes, sizes.back()),
                                .key = with_one_batch_axis(with_heads(keys, key_heads), sizes, key_heads),
                                .value = with_one_batch_axis(with_heads(values, key_heads), sizes, key_heads)}},
                      .leading_sizes = {sizes.end() - (rank - 2), sizes.end()}};
  if (mask.defined()) {
    Sizes scores = sizes;
    scores.insert(scores.end(), {query.sym_size(-2), key.sym_size(-2)});
    check.mask(mask, scores, "[..., H, Sq, Sk]", "query", query);
    checked.call.mask = four_axis_mask(mask, c10::SymIntArrayRef(sizes).slice(0, sizes.size() - 1));
    checked.call.mask_summary = prepass_result_of(mask, checked.call.mask);
  }
  add_options(check, options, checked.call);
  return checked;
}

CheckedCall check_and_cast(const Checks& check, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const std::optional<at::Tensor>& mask, const SharedOptions& options, bool enable_gqa) {
  return check_attention(check, autocast(query), autocast(key), autocast(value), mask.value_or(at::Tensor()), options,
                         enable_gqa);
}

AttentionCall check_merged_heads(const Checks& check, const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& value, const at::Tensor& mask, const SharedOptions& options,
                                 bool enable_gqa) {
  if (!mask.defined() || mask.dim() != 3)
    return check_attention(check, query, key, value, mask, options, enable_gqa).call;
  check.mask(mask, {query.sym_size(0), query.sym_size(2), key.sym_size(2)}, "[B, Sq, Sk]", "the input", query);
  AttentionCall call = check_attention(check, query, key, value, mask.unsqueeze(1), options, enable_gqa).call;
  call.mask_summary = prepass_result_of(mask, call.mask);
  return call;
}

void check_block_size(const Checks& check, int64_t block_size) {
  check(is_block_size(block_size), "block_size must be ", kBlockSizes, ", but is ", block_size);
}

void add_layout(const Checks& check, const at::Tensor& layout, int64_t block_size, CheckedCall& checked) {
  AttentionCall& call = checked.call;
  check_block_size(check, block_size);
  check.defined("layout", layout);
  check.same_device("layout", layout, "query", call.query);
  check(c10::isIntegralType(layout.scalar_type(), /*includeBool=*/true), "layout must be bool or integer, but is ",
        layout.scalar_type());

  std::vector<c10::SymInt> sizes = checked.leading_sizes;
  if (sizes.size() < 2) sizes.insert(sizes.begin(), 2 - sizes.size(), 1);
  const std::vector<c10::SymInt> batch_sizes(sizes.begin(), sizes.end() - 1);
  for (const at::Tensor& tensor : {call.query, call.key}) sizes.push_back(count_blocks(tensor.sym_size(2), block_size));
  bool fits = layout.dim() >= 2 && layout.dim() <= std::ssize(sizes);
  for (int64_t axis = -1; fits && axis >= -layout.dim(); --axis) {
    fits = layout.sym_size(axis) == sizes.end()[axis] || (axis < -2 && layout.sym_size(axis) == 1);
  }
  check(fits, "layout must be [B, H, Sq / block_size, Sk / block_size] = ", c10::SymIntArrayRef(sizes),
        ", where B and H may be 1 or left out, but is ", layout.sym_sizes());

  call.block_size = block_size;
  call.layout = four_axis_layout(layout.to(at::kBool), batch_sizes);
  call.block_lists = prepass_result_of(layout, call.layout, block_size);
}

void add_packing(const Checks& check, const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k,
                 const c10::SymInt& max_seqlen_q, const c10::SymInt& max_seqlen_k, AttentionCall& call) {
  const auto longest = [&](std::string_view name, const c10::SymInt& length, const at::Tensor& tokens) {
    check(length >= 0, name, " must not be negative, but is ", length);
    return length.min(tokens.sym_size(2));
  };
  call.query_starts = checked_lengths(check, "cu_seqlens_q", cu_seqlens_q, call.query);
  call.key_starts = checked_lengths(check, "cu_seqlens_k", cu_seqlens_k, call.query);
  check(cu_seqlens_q.sym_size(0) == cu_seqlens_k.sym_size(0) && cu_seqlens_q.sym_size(0) > 0,
        "cu_seqlens_q and cu_seqlens_k must both be [sequences + 1], but are ", cu_seqlens_q.sym_sizes(), " and ",
        cu_seqlens_k.sym_sizes());
  call.max_query_length = longest("max_seqlen_q", max_seqlen_q, call.query);
  call.max_key_length = longest("max_seqlen_k", max_seqlen_k, call.key);
}

SharedOptions with_weights(const Checks& check, SharedOptions options) {
  check(options.backend == "auto" || options.backend == "materialized",
        R"(only the backend "materialized" returns probabilities, but backend is ")", options.backend, '"');
  options.backend = "materialized";
  return options;
}

}  // namespace heddle::autograd
