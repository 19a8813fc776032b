#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/options.h>
#include <heddle/autograd/attention/packed.h>
#include <heddle/autograd/attention/run.h>

namespace heddle::autograd {

at::Tensor packed_attention(const AttentionOptions& options, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value, const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k,
                            const c10::SymInt& max_seqlen_q, const c10::SymInt& max_seqlen_k) {
  const Checks check("packed_attention");
  const auto as_one_entry = [&](std::string_view name, const at::Tensor& tokens) {
    check.floats(name, tokens);
    check(tokens.dim() == 3, name, " must be [tokens, H, D], but is ", tokens.sym_sizes());
    return tokens.unsqueeze(0).transpose(1, 2);
  };
  const auto longest = [&](std::string_view name, const c10::SymInt& length, const at::Tensor& tokens) {
    check(length >= 0, name, " must not be negative, but is ", length);
    return length.min(tokens.sym_size(0));
  };
  check(!options.key_lengths().defined(), "key_lengths does not apply: cu_seqlens_k gives the lengths");
  AttentionCall call = check_and_cast(check, as_one_entry("query", query), as_one_entry("key", key),
                                      as_one_entry("value", value), {}, options.shared(), options.enable_gqa())
                           .call;
  call.query_starts = checked_lengths(check, "cu_seqlens_q", cu_seqlens_q, query);
  call.key_starts = checked_lengths(check, "cu_seqlens_k", cu_seqlens_k, query);
  check(cu_seqlens_q.sym_size(0) == cu_seqlens_k.sym_size(0) && cu_seqlens_q.sym_size(0) > 0,
        "cu_seqlens_q and cu_seqlens_k must both be [sequences + 1], but are ", cu_seqlens_q.sym_sizes(), " and ",
        cu_seqlens_k.sym_sizes());
  call.max_query_length = longest("max_seqlen_q", max_seqlen_q, query);
  call.max_key_length = longest("max_seqlen_k", max_seqlen_k, key);
  return run_attention(check, call).output.transpose(1, 2).squeeze(0);
}

}  // namespace heddle::autograd
