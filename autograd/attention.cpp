#include <heddle/autograd/attention.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/packed.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/support/autocast.h>
#include <heddle/backends/attention/backend.h>
#include <heddle/core/attention/heads.h>

#include <ostream>

namespace heddle {

using autograd::CheckedCall;
using autograd::Checks;

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, const AttentionOptions& options) {
  const Checks check("attention");
  const CheckedCall checked =
      autograd::check_and_cast(check, query, key, value, mask, options.shared(), options.enable_gqa());
  return checked.restore(autograd::run_attention(check, checked.call).output);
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
  CheckedCall checked =
      autograd::check_and_cast(check, query, key, value, mask, options.shared(), options.enable_gqa());
  checked.call.returns_lse = true;
  const AttentionResult result = autograd::run_attention(check, checked.call);
  return {checked.restore(result.output), checked.restore(result.lse)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> attention_with_weights(const at::Tensor& query, const at::Tensor& key,
                                                                      const at::Tensor& value,
                                                                      const std::optional<at::Tensor>& mask,
                                                                      const AttentionOptions& options) {
  const Checks check("attention_with_weights");
  const CheckedCall checked = autograd::check_and_cast(
      check, query, key, value, mask, autograd::with_weights(check, options.shared()), options.enable_gqa());
  const AttentionResult result = autograd::run_attention(check, checked.call);
  return {checked.restore(result.output), checked.restore(result.probabilities),
          checked.restore(autograd::dropout_mask_or_ones(result.dropout_mask, result.probabilities))};
}

at::Tensor packed_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                            const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k, int64_t max_seqlen_q,
                            int64_t max_seqlen_k, const AttentionOptions& options) {
  return autograd::packed_attention(options, query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k);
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
    return split_heads(autograd::autocast(merged), count);
  };
  const AttentionCall call =
      autograd::check_merged_heads(check, heads(query, num_heads), heads(key, key_heads), heads(value, key_heads),
                                   mask.value_or(at::Tensor()), options.shared(), options.enable_gqa());
  const at::Tensor output = autograd::run_attention(check, call).output;
  return layout == HeadLayout::kMerged ? merge_heads(output) : output;
}

Explanation explain(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                    const std::optional<at::Tensor>& mask, const AttentionOptions& options) {
  const Checks check("explain");
  const AttentionCall call =
      autograd::check_and_cast(check, query, key, value, mask, options.shared(), options.enable_gqa()).call;
  const autograd::NoAutocast no_autocast;
  backends::Selection selection = backends::select(check.function(), call);
  return {std::string(selection.backend != nullptr ? selection.backend->name : ""), std::move(selection.passed_over)};
}

std::ostream& operator<<(std::ostream& stream, const Explanation& explanation) {
  stream << (explanation.backend.empty() ? "no backend" : explanation.backend);
  for (const auto& [name, reason] : explanation.passed_over) stream << "; not " << name << ", since " << reason;
  return stream;
}

}  // namespace heddle
