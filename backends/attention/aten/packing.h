#pragma once

// A packed call as a padded batch, for the backends written in ATen. Differentiable, and without a host sync.

#include <heddle/core/attention/call.h>

namespace heddle::backends {

/// Moves rows between a [1, heads, tokens, ...] tensor and its [sequences, heads, max_length, ...] form.
class Packing {
 public:
  Packing(const at::Tensor& starts, const c10::SymInt& tokens, const c10::SymInt& max_length);

  /// Rows past a sequence's end are zero.
  [[nodiscard]] at::Tensor pad(const at::Tensor& packed) const;
  /// Tokens that no sequence owns are `fill`.
  [[nodiscard]] at::Tensor unpad(const at::Tensor& padded, double fill = 0) const;
  [[nodiscard]] const at::Tensor& lengths() const { return lengths_; }

 private:
  c10::SymInt tokens_;
  at::Tensor lengths_;  ///< int64 [sequences]
  at::Tensor sources_;  ///< int64 [sequences, max_length]: each row's token, or `tokens_` for padding
};

struct PaddedCall {
  Packing queries;
  Packing keys;
  AttentionCall call;

  explicit PaddedCall(const AttentionCall& packed);
};

/// Returns a scalar to add to a packed call's output: 0 if its cumulative lengths are good, and otherwise NaN.
at::Tensor nan_if_lengths_are_bad(const AttentionCall& packed);

}  // namespace heddle::backends
