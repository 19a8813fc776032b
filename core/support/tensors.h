#pragma once

// Small facts about tensors that every operation needs.

#include <ATen/core/Tensor.h>

namespace heddle {

/// The type that scores and sums are computed in.
inline at::ScalarType accumulation_type(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

/// Puts axes of size 1 in front of a tensor until it has `rank` of them.
inline at::Tensor with_rank(at::Tensor tensor, int64_t rank) {
  while (tensor.dim() < rank) tensor = tensor.unsqueeze(0);
  return tensor;
}

/// Returns tokens [..., E] as [T, E]. An undefined tensor stays undefined.
inline at::Tensor as_matrix(const at::Tensor& tokens) {
  return tokens.defined() ? with_rank(tokens, 2).flatten(0, -2) : tokens;
}

inline bool is_aligned(const at::Tensor& tensor, size_t bytes) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % bytes == 0;
}

/// Returns an uninitialized, contiguous tensor of the same shape. An undefined tensor stays undefined.
inline at::Tensor empty_contiguous(const at::Tensor& like, std::optional<at::ScalarType> type = {}) {
  return like.defined() ? like.new_empty_symint(like.sym_sizes(), type.value_or(like.scalar_type())) : like;
}

/// Returns a tensor of the same shape that takes no memory, in place of one whose values nothing reads.
inline at::Tensor stand_in_for(const at::Tensor& like, std::optional<at::ScalarType> type = {}) {
  return like.new_empty({}, type.value_or(like.scalar_type())).expand_symint(like.sym_sizes());
}

/// Whether all of a tensor's entries share one number in memory, as those of a stand-in do.
inline bool is_stand_in(const at::Tensor& tensor) {
  return tensor.numel() > 1 && tensor.storage().nbytes() == tensor.itemsize();
}

}  // namespace heddle
