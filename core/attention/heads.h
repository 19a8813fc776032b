#pragma once

// The memory layouts of [B, H, S, D] tensors.

#include <ATen/core/Tensor.h>

namespace heddle {

/// Views [B, S, heads * D] as [B, heads, S, D].
inline at::Tensor split_heads(const at::Tensor& merged, const c10::SymInt& heads) {
  return merged.unflatten_symint(2, {heads, merged.sym_size(2) / heads}).transpose(1, 2);
}

inline at::Tensor merge_heads(const at::Tensor& heads) { return heads.transpose(1, 2).flatten(2); }

/// Returns a [B, H, S, D] tensor whose channels lie next to each other, which is a copy only if they did not.
inline at::Tensor with_dense_rows(const at::Tensor& heads) { return heads.stride(3) == 1 ? heads : heads.contiguous(); }

/// Whether a [B, H, S, D] tensor has its tokens next to each other, and its channels apart.
inline bool is_channels_first_view(const at::Tensor& tensor) {
  return tensor.sym_stride(2) == 1 && tensor.sym_stride(3) > 1;
}

}  // namespace heddle
