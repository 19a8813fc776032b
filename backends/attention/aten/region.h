#pragma once

#include <heddle/core/attention/call.h>

namespace heddle::backends {

/// [begin, end).
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  /// Returns the span's part of a tensor's axis.
  [[nodiscard]] at::Tensor of(const at::Tensor& tensor, int64_t axis) const {
    return size() == tensor.size(axis) ? tensor : tensor.narrow(axis, begin, size());
  }
};

/// A box of a call's scores, or some of its columns.
struct Region {
  Span batch;
  Span heads;
  Span key_heads;  ///< that those read
  Span queries;
  Span keys;
  /// Int64: the region's keys, in place of `keys`. The layout keeps each of them for all of its queries.
  at::Tensor gathered_keys;

  static Region whole(const AttentionCall& call);

  [[nodiscard]] bool is_gathered() const { return gathered_keys.defined(); }
  [[nodiscard]] int64_t key_count() const { return is_gathered() ? gathered_keys.size(0) : keys.size(); }

  /// A view of its part of a [B, H, Sq, ...] tensor.
  [[nodiscard]] at::Tensor query_rows(const at::Tensor& tensor) const;
  /// The region's part of a [B, Hkv, Sk, ...] tensor, to be read.
  [[nodiscard]] at::Tensor key_rows(const at::Tensor& tensor) const;
  /// The region's part of a tensor that broadcasts to the scores, to be read.
  [[nodiscard]] at::Tensor scores(const at::Tensor& tensor) const;

  /// Add to those last two parts.
  void add_to_key_rows(const at::Tensor& tensor, const at::Tensor& addend, double factor = 1) const;
  void add_to_scores(const at::Tensor& tensor, const at::Tensor& addend) const;
};

}  // namespace heddle::backends
