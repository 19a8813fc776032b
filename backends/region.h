#pragma once

#include <heddle/core/attention_call.h>

namespace heddle::backends {

/// [begin, end).
struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
  /// This part of a tensor's axis.
  [[nodiscard]] at::Tensor of(const at::Tensor& tensor, int64_t axis) const {
    return size() == tensor.size(axis) ? tensor : tensor.narrow(axis, begin, size());
  }
};

/// A box of a call's scores, with all of its heads.
struct Region {
  Span batch;
  Span queries;
  Span keys;

  static Region whole(const AttentionCall& call) {
    return {{0, call.query.size(0)}, {0, call.query.size(2)}, {0, call.key.size(2)}};
  }

  /// Its part of a [B, heads, Sq, ...] tensor.
  [[nodiscard]] at::Tensor query_rows(const at::Tensor& tensor) const { return queries.of(batch.of(tensor, 0), 2); }
  /// Its part of a [B, heads, Sk, ...] tensor.
  [[nodiscard]] at::Tensor key_rows(const at::Tensor& tensor) const { return keys.of(batch.of(tensor, 0), 2); }
  /// Its part of a tensor that broadcasts to the scores.
  [[nodiscard]] at::Tensor scores(at::Tensor tensor) const {
    for (const auto& [span, axis] : {std::pair{batch, 0}, {queries, 2}, {keys, 3}}) {
      if (tensor.size(axis) != 1) tensor = span.of(tensor, axis);
    }
    return tensor;
  }
};

}  // namespace heddle::backends
