#pragma once

// From a caller's arguments to the AttentionCall that backends take.

#include <heddle/autograd/attention_options.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/core/attention/call.h>

namespace heddle::autograd {

struct CheckedCall {
  AttentionCall call;
  std::vector<c10::SymInt> leading_sizes;  ///< the caller's [..., H], which the call has as [B, H]

  /// Gives a [B, H, ...] result the caller's leading axes.
  [[nodiscard]] at::Tensor restore(const at::Tensor& result) const;
};

/// Checks the arguments of `attention`, and brings them to four axes.
CheckedCall check_attention(const Checks& check, const at::Tensor& query, const at::Tensor& key,
                            const at::Tensor& value, const at::Tensor& mask, const SharedOptions& options,
                            bool enable_gqa);

/// Does the same after autocast has had its say.
CheckedCall check_and_cast(const Checks& check, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const std::optional<at::Tensor>& mask, const SharedOptions& options, bool enable_gqa);

/// `check_attention` for [B, H, S, D] views of inputs that have no head axis, where a 3-D mask is [B, Sq, Sk].
AttentionCall check_merged_heads(const Checks& check, const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& value, const at::Tensor& mask, const SharedOptions& options,
                                 bool enable_gqa);

void check_block_size(const Checks& check, int64_t block_size);
void add_layout(const Checks& check, const at::Tensor& layout, int64_t block_size, CheckedCall& checked);

/// Makes a call on [1, H, tokens, D] tensors one on packed sequences.
void add_packing(const Checks& check, const at::Tensor& cu_seqlens_q, const at::Tensor& cu_seqlens_k,
                 const c10::SymInt& max_seqlen_q, const c10::SymInt& max_seqlen_k, AttentionCall& call);

/// Returns the options with the backend that returns probabilities, if they have left the choice open or named it.
SharedOptions with_weights(const Checks& check, SharedOptions options);

}  // namespace heddle::autograd
