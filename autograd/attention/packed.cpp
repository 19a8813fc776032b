#include <heddle/autograd/attention/arguments.h>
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
  check(!options.key_lengths().defined(), "key_lengths does not apply: cu_seqlens_k gives the lengths");
  AttentionCall call = check_and_cast(check, as_one_entry("query", query), as_one_entry("key", key),
                                      as_one_entry("value", value), {}, options.shared(), options.enable_gqa())
                           .call;
  add_packing(check, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, call);
  return run_attention(check, call).output.transpose(1, 2).squeeze(0);
}

}  // namespace heddle::autograd
