#pragma once

#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda {

/// A tile of 16-bit values in blocks of 8 x 8, each of which is one line. A warp writes a fragment to it in whole
/// lines, and ldmatrix and wgmma read it along either axis, so it passes from kernel to kernel through global memory as
/// it is.
template <typename T, int kRows, int kColumns>
struct BlockedTile {
  static constexpr int kChunk = 8;

  alignas(128) T blocks[kRows / 8][kColumns / 8][8][8];

  [[nodiscard]] HEDDLE_DEVICE const T* at(int row, int column) const {
    return &blocks[row >> 3][column >> 3][row & 7][column & 7];
  }

  /// Writes a warp's fragment with its corner at (`row`, `column`).
  template <int kWidth>
  HEDDLE_DEVICE void write(int row, PackedFragment<kWidth> fragment, int column = 0) {
    uint32_t* const first = reinterpret_cast<uint32_t*>(blocks[row >> 3][column >> 3]) + Lane().index;
    for_each_pair<kWidth>(
        [&](int group, int half) { first[((half * kColumns / 8) + group) * kWarpSize] = fragment.at(group, half); });
  }
};

}  // namespace heddle::cuda
