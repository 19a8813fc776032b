#pragma once

// Transposes a tile of bytes. A thread turns a patch of 4 rows in its registers, which gives a word for each column.
// The words pass through shared memory, so that the block stores whole lines.

#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/float8/rounding.cuh>
#include <heddle/cuda/gemm/strip.cuh>

namespace heddle::cuda::float8 {

inline constexpr int kThreads = 256;
inline constexpr int kLanesPerRow = kTileSide / kVector;
inline constexpr int kPatchRows = 4;
inline constexpr int kPatchesAtOnce = kThreads / kLanesPerRow;  ///< one below the other
inline constexpr int kPatchesPerColumn = kTileSide / kPatchRows;

using TilePlace = gemm::Strip<kThreads, kLanesPerRow, kVector>;

/// The FP8 bytes of kPatchRows rows and kVector columns.
struct Patch {
  uint2 rows[kPatchRows];
};

/// Lies in shared memory.
class Transposer {
 public:
  /// Takes the calling thread's columns of the tile's `number`-th patch from the top.
  HEDDLE_DEVICE void put(int number, const Patch& patch) {
    const auto& [a, b, c, d] = patch.rows;
    const int column = thread_index() % kLanesPerRow * kVector;
    put_square(number, column, a.x, b.x, c.x, d.x);
    put_square(number, column + 4, a.y, b.y, c.y, d.y);
  }

  /// After a barrier, stores the tile that starts at (`first_row`, `first_column`) of a [rows, width] matrix.
  HEDDLE_DEVICE void store(void* transposed, int64_t rows, int64_t width, int64_t first_row,
                           int64_t first_column) const {
    constexpr int kRunsPerColumn = kTileSide / kAlignment;
    const int run = thread_index() % kRunsPerColumn;
    const int64_t row = first_row + (run * kAlignment);
#pragma unroll
    for (int first = 0; first < kTileSide; first += kThreads / kRunsPerColumn) {
      const int column = first + (thread_index() / kRunsPerColumn);
      const int start = swizzled(4 * run, column);
      const uint4 words = *reinterpret_cast<const uint4*>(&words_[column][start & ~3]);
      if (row >= rows || first_column + column >= width) continue;
      auto* const target = static_cast<uint8_t*>(transposed) + ((first_column + column) * padded(rows)) + row;
      *reinterpret_cast<uint4*>(target) = start % 4 == 0 ? words : uint4{words.z, words.w, words.x, words.y};
    }
  }

 private:
  /// A warp puts two neighbouring patches of 16 groups of columns. The swizzle gives each its own bank.
  static HEDDLE_DEVICE int swizzled(int number, int column) { return number ^ (column / kVector * 2); }

  HEDDLE_DEVICE void put_square(int number, int column, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    const uint32_t upper[] = {__byte_perm(a, b, 0x5140), __byte_perm(a, b, 0x7362)};
    const uint32_t lower[] = {__byte_perm(c, d, 0x5140), __byte_perm(c, d, 0x7362)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words_[column + i][swizzled(number, column)] = __byte_perm(upper[i / 2], lower[i / 2], i % 2 ? 0x7632 : 0x5410);
    }
  }

  alignas(16) uint32_t words_[kTileSide][kPatchesPerColumn];
};

}  // namespace heddle::cuda::float8
