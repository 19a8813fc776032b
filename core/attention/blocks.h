#pragma once

// The blocks of a block-sparse layout.

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace heddle {

inline constexpr const char* kBlockSizes = "16, 32, 64 or 128";

inline bool is_block_size(int64_t size) { return size == 16 || size == 32 || size == 64 || size == 128; }

/// The last block may be ragged.
template <typename Size>
Size count_blocks(const Size& length, int64_t block_size) {
  return (length + (block_size - 1)) / block_size;
}

/// From bool [..., Sq, Sk] to whether each block has any true entry.
at::Tensor blocks_with_any(at::Tensor shown, int64_t block_size);

}  // namespace heddle
