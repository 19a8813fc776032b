#include <heddle/autograd/attention.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/function.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/support/function.h>
#include <heddle/backends/attention/backend.h>

#include <ostream>

namespace heddle {

using autograd::CheckedCall;
using autograd::Checks;

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, const AttentionOptions& options) {
  const Checks check("attention");
  const CheckedCall checked = autograd::check_and_cast(check, query, key, value, mask, options);
  return checked.restore(autograd::run_attention(check, checked.call, options.backend())[autograd::kOutput]);
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal,
                     std::optional<double> scale, bool enable_gqa) {
  return attention(query, key, value, mask,
                   AttentionOptions().dropout_p(dropout_p).is_causal(is_causal).scale(scale).enable_gqa(enable_gqa));
}

std::tuple<at::Tensor, at::Tensor> attention_with_lse(const at::Tensor& query, const at::Tensor& key,
                                                      const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                                      const AttentionOptions& options) {
  const Checks check("attention_with_lse");
  CheckedCall checked = autograd::check_and_cast(check, query, key, value, mask, options);
  checked.call.returns_lse = true;
  const autograd::Tensors outputs = autograd::run_attention(check, checked.call, options.backend());
  return {checked.restore(outputs[autograd::kOutput]), checked.restore(outputs[autograd::kLse])};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_with_weights(const at::Tensor& query, const at::Tensor& key,
                                                                      const at::Tensor& value,
                                                                      const std::optional<at::Tensor>& mask,
                                                                      const AttentionOptions& options) {
  const Checks check("attention_with_weights");
  const CheckedCall checked = autograd::check_and_cast(check, query, key, value, mask, options);
  const autograd::Tensors outputs =
      autograd::run_attention(check, checked.call, autograd::backend_for_weights(check, options.backend()));
  const at::Tensor& probabilities = outputs[autograd::kProbabilities];
  return {checked.restore(outputs[autograd::kOutput]), checked.restore(probabilities),
          checked.restore(autograd::dropout_mask_or_ones(outputs[autograd::kDropoutMask], probabilities))};
}

at::Tensor packed_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k, int64_t max_seqlen_q,
                            int64_t max_seqlen_k, const AttentionOptions& options) {
  const Checks check("packed_attention");
  const auto as_batch = [&](std::string_view name, const at::Tensor& tokens) {
    check.floats(name, tokens);
    check(tokens.dim() == 3, name, " must be [tokens, H, D], but is ", tokens.sym_sizes());
    return tokens.unsqueeze(0).transpose(1, 2);
  };
  const auto longest = [&](std::string_view name, int64_t length, const at::Tensor& tokens) {
    check(length >= 0, name, " must not be negative, but is ", length);
    return tokens.sym_size(0) >= length ? length : tokens.sym_size(0).guard_int(__FILE__, __LINE__);
  };
  check(!options.key_lengths().defined(), "key_lengths does not apply: cu_seqlens_k gives the lengths");
  AttentionCall call = autograd::check_and_cast(check, as_batch("query", query), as_batch("key", key),
                                                as_batch("value", value), {}, options)
                           .call;
  call.query_starts = autograd::checked_lengths(check, "cu_seqlens_q", cu_seqlens_q, query);
  call.key_starts = autograd::checked_lengths(check, "cu_seqlens_k", cu_seqlens_k, query);
  check(cu_seqlens_q.sym_size(0) == cu_seqlens_k.sym_size(0) && cu_seqlens_q.sym_size(0) > 0,
        "cu_seqlens_q and cu_seqlens_k must both be [sequences + 1], but are ", cu_seqlens_q.sym_sizes(), " and ",
        cu_seqlens_k.sym_sizes());
  call.max_query_length = longest("max_seqlen_q", max_seqlen_q, query);
  call.max_key_length = longest("max_seqlen_k", max_seqlen_k, key);
  return autograd::run_attention(check, call, options.backend())[autograd::kOutput].transpose(1, 2).squeeze(0);
}

at::Tensor multi_head_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                int64_t num_heads, const std::optional<at::Tensor>& mask,
                                const AttentionOptions& options, HeadLayout layout) {
  const Checks check("multi_head_attention");
  for (const auto& [name, tensor] : {std::pair{"query", query}, {"key", key}, {"value", value}}) {
    check.floats(name, tensor);
    check(tensor.dim() == 3 && tensor.sym_size(2) > 0, name, " must be [B, S, H * D], but is ", tensor.sym_sizes());
  }
  check(num_heads > 0 && query.sym_size(2) % num_heads == 0, "num_heads must divide query's width ", query.sym_size(2),
        ", but is ", num_heads);
  const c10::SymInt head_dim = query.sym_size(2) / num_heads;
  check(key.sym_size(2) % head_dim == 0, "key's width must be a multiple of the head size ", head_dim, ", but is ",
        key.sym_size(2));
  const c10::SymInt key_heads = key.sym_size(2) / head_dim;
  check(value.sym_size(2) % key_heads == 0, "value's width must be a multiple of key's ", key_heads, " heads, but is ",
        value.sym_size(2));

  const auto heads = [](const at::Tensor& merged, const c10::SymInt& count) {
    return autograd::split_heads(autograd::autocast(merged), count);
  };
  const AttentionCall call =
      autograd::check_merged_heads(check, heads(query, num_heads), heads(key, key_heads), heads(value, key_heads),
                                   mask.value_or(at::Tensor()), options);
  const at::Tensor output = autograd::run_attention(check, call, options.backend())[autograd::kOutput];
  return layout == HeadLayout::kMerged ? autograd::merge_heads(output) : output;
}

Explanation explain(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    const std::optional<at::Tensor>& mask, const AttentionOptions& options) {
  const Checks check("explain");
  const AttentionCall call = autograd::check_and_cast(check, query, key, value, mask, options).call;
  const autograd::NoAutocast no_autocast;
  backends::Selection selection = backends::select(check.function(), call, options.backend());
  return {std::string(selection.backend != nullptr ? selection.backend->name : ""), std::move(selection.passed_over)};
}

std::ostream& operator<<(std::ostream& stream, const Explanation& explanation) {
  stream << (explanation.backend.empty() ? "no backend" : explanation.backend);
  for (const auto& [name, reason] : explanation.passed_over) stream << "; not " << name << ", since " << reason;
  return stream;
}

}  // namespace heddle
