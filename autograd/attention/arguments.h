#pragma once

// From a caller's arguments to the AttentionCall that backends take.

#include <heddle/autograd/attention.h>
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
                            const at::Tensor& value, const at::Tensor& mask, const AttentionOptions& options);

/// The same, after autocast has had its say.
CheckedCall check_and_cast(const Checks& check, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const std::optional<at::Tensor>& mask, const AttentionOptions& options);

/// `check_attention` for [B, H, S, D] views of inputs that have no head axis, where a 3-D mask is [B, Sq, Sk].
AttentionCall check_merged_heads(const Checks& check, const at::Tensor& query, const at::Tensor& key,
                                 const at::Tensor& value, const at::Tensor& mask, const AttentionOptions& options);

/// [B, S, heads * D] as [B, heads, S, D], without a copy.
inline at::Tensor split_heads(const at::Tensor& merged, const c10::SymInt& heads) {
  return merged.unflatten_symint(2, {heads, merged.sym_size(2) / heads}).transpose(1, 2);
}

inline at::Tensor merge_heads(const at::Tensor& heads) { return heads.transpose(1, 2).flatten(2); }

/// The backend that returns probabilities, for a call that has left the choice open or named it.
inline std::string_view backend_for_weights(const Checks& check, std::string_view requested) {
  check(requested == "auto" || requested == "materialized",
        R"(only the backend "materialized" returns probabilities, but backend is ")", requested, '"');
  return "materialized";
}

/// Contiguous int32, with larger values saturated.
at::Tensor checked_lengths(const Checks& check, std::string_view name, const at::Tensor& lengths,
                           const at::Tensor& query);

}  // namespace heddle::autograd
