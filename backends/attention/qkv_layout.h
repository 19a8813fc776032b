#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/support/fields.h>

namespace heddle::backends {

/// Each is [B, heads, S, D], or undefined where a layout has none.
struct QkvHeads {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor gate;
};

/// How the channels of attention's projection divide into heads: those of Q, then K, then V.
struct QkvLayout {
  int64_t heads = 0;
  int64_t key_heads = 0;
  bool is_gated = false;  ///< whether each query head is followed by its output gate
  int64_t key_parts = 2;  ///< 2 for K and V, 1 where K is V too, and 0 where an earlier layer has both

  HEDDLE_FIELDS(heads, key_heads, is_gated, key_parts)

  /// The width of Q with its gates, and that of K with V, in heads.
  [[nodiscard]] int64_t query_width() const { return is_gated ? 2 * heads : heads; }
  [[nodiscard]] int64_t key_width() const { return key_parts * key_heads; }

  /// Returns views of a projection [B, S, channels], or of its gradient. With `of_memory`, K and V lie in that.
  [[nodiscard]] QkvHeads split(const at::Tensor& of_input, const at::Tensor& of_memory) const;
};

}  // namespace heddle::backends
