#pragma once

// Hopper's swizzled tiles of 16-bit values in shared memory, and the TMA copies and stores that move data in and out
// of them.

#include <cuda.h>
#include <heddle/cuda/ptx/hopper/tensor_map.h>
#include <heddle/cuda/ptx/hopper/barrier.cuh>
#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda::hopper {

/// HeadRows in a TensorMap's coordinates. A producer finds them before it waits for a buffer, so that its copy starts
/// the moment that the buffer is free.
struct LocatedRows {
  int shift = 0;
  uint32_t low = 0;
  uint32_t high = 0;

  LocatedRows() = default;
  HEDDLE_DEVICE LocatedRows(const TensorMap& map, const HeadRows& source) : shift(source.count - map.rows) {
    // As C++, parts of this would be computed ahead of a producer's loop, which has no registers to keep them.
    asm volatile(
        "{.reg .b64 offset; mul.wide.s32 offset, %2, %3; mad.wide.s32 offset, %4, %5, offset;"
        "mad.wide.s32 offset, %6, %7, offset; cvt.u32.u64 %0, offset; shr.b64 offset, offset, %8;"
        "cvt.u32.u64 %1, offset; and.b32 %0, %0, %9; and.b32 %1, %1, %9;}"
        : "=&r"(low), "=&r"(high)
        : "r"(source.batch), "r"(map.batch_stride), "r"(source.head), "r"(map.head_stride), "r"(source.first + shift),
          "r"(map.row_stride), "n"(TensorMap::kOffsetBits), "n"((1 << TensorMap::kOffsetBits) - 1));
  }
};

/// Columns are cut into panels of 64, each a row-major [kRows, 64] matrix in the 128-byte swizzle: chunk c (16 bytes)
/// of row r lies at chunk c ^ (r % 8). TMA writes this layout, and wgmma reads it along either axis.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0);
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowChunks = 8;
  static constexpr int kChunk = 8;  ///< the values in a chunk

  uint4 chunks[kPanels][kRows][kRowChunks];

  /// Returns the 8 columns from `8 * group` of a row.
  HEDDLE_DEVICE uint4& chunk(int row, int group) {
    return chunks[group / kRowChunks][row][(group % kRowChunks) ^ (row & 7)];
  }

  /// Returns the chunk that starts at `column`, for ldmatrix.
  [[nodiscard]] HEDDLE_DEVICE const uint16_t* at(int row, int column) const {
    return reinterpret_cast<const uint16_t*>(&chunks[column >> 6][row][((column >> 3) ^ row) & 7]);
  }

  /// Starts the TMA copy from (`row`, `column`) of `source` to `tile_row`. What lies outside it arrives as zeros.
  HEDDLE_DEVICE void load(const TensorMap& map, const LocatedRows& source, int row, int column, Barrier& arrived,
                          int tile_row = 0) {
#pragma unroll
    for (int box = 0; box < kPanels * ceil_div(kRows, kMaxBoxRows); ++box) {
      const int panel = box % kPanels;
      const int down = box / kPanels * kMaxBoxRows;
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
          "[%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(chunks[panel][tile_row + down])),
          "l"(&map.descriptor), "r"(arrived.address()), "r"(column + (panel * kPanelColumns)),
          "r"(row + down - source.shift), "r"(source.low), "r"(source.high)
          : "memory");
    }
  }

  /// Starts the TMA copy of a box of rows from `tile_row` to `row` of `target`. What lies outside it is left out.
  HEDDLE_DEVICE void store(const TensorMap& map, const LocatedRows& target, int row, int tile_row) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
                       shared_address(chunks[panel][tile_row])),
                   "l"(&map.descriptor), "r"(panel * kPanelColumns), "r"(row - target.shift), "r"(target.low),
                   "r"(target.high)
                   : "memory");
    }
  }

  /// Writes a warp's fragment with its corner at (`row`, `column`).
  template <int kWidth>
  HEDDLE_DEVICE void write(int row, int column, const PackedFragment<kWidth>& fragment) {
    const Lane lane;
#pragma unroll
    for (int block = 0; block < kWidth / 16; ++block) {
      const uint32_t* pairs = &fragment.pairs[4 * block];
      const uint4& target = chunk(row + (lane.index % 16), (column / 8) + (2 * block) + (lane.index / 16));
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(&target)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }
};

/// Each warp has such a tile of scratch space for `store_rows`.
using Staging = Tile<kFragmentRows, kPanelColumns>;

/// Stores a fragment's first `rows` rows and `columns` columns (a multiple of 8) to global memory, in whole lines.
/// Unlike a TMA store, this stops at the end of a packed sequence.
template <typename T, int kColumns>
HEDDLE_DEVICE void store_rows(const Fragment<kColumns>& fragment, Staging& staging, T* corner, int64_t row_stride,
                              int rows, int columns) {
  const Lane lane;
  const int group = lane.index % 8;
  T* const first = corner + (lane.index / 8 * row_stride) + (8 * group);
  columns = smaller(columns, kColumns);
#pragma unroll
  for (int panel = 0; panel < kColumns; panel += kPanelColumns) {
#pragma unroll
    for (int column = 0; column < smaller(kPanelColumns, kColumns - panel); column += 16) {
      staging.write(0, column, pack<T, 16>(fragment, panel + column));
    }
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kFragmentRows / 4; ++pass) {
      const int row = (4 * pass) + (lane.index / 8);
      const uint4 chunk = staging.chunk(row, group);
      auto* target = reinterpret_cast<uint4*>(first + (4 * pass * row_stride) + panel);
      if (row < rows && panel + (8 * group) < columns) *target = chunk;
    }
    __syncwarp();
  }
}

/// Does what `store_rows` does for a tensor whose columns are dense, and have room for a multiple of 8 rows.
template <typename T, int kColumns>
HEDDLE_DEVICE void store_columns(const Fragment<kColumns>& fragment, Staging& staging, T* corner, int64_t column_stride,
                                 int rows, int columns) {
  const Lane lane;
  const int column = lane.index / 2;
  const int half = lane.index % 2;
  T* target = corner + (column * column_stride) + (8 * half);
#pragma unroll
  for (int first = 0; first < kColumns; first += 16) {
    // Slot 8 m + c receives column c of the m-th 8 x 8 quadrant.
    uint4* const slots = staging.chunks[0][first % kPanelColumns / 4];
    const PackedFragment<16> block = pack<T, 16>(fragment, first);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(slots + lane.index)),
                 "r"(block.pairs[0]), "r"(block.pairs[1]), "r"(block.pairs[2]), "r"(block.pairs[3])
                 : "memory");
    __syncwarp();
    const uint4 chunk = slots[(column / 8 * 16) + (8 * half) + (column % 8)];
    if (8 * half < rows && first + column < columns) *reinterpret_cast<uint4*>(target) = chunk;
    target += 16 * column_stride;
  }
  __syncwarp();
}

/// Starts to bring the line that holds `source` into the L2 cache.
HEDDLE_DEVICE void prefetch_line(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

/// Starts a bulk TMA copy of contiguous bytes into shared memory.
HEDDLE_DEVICE void tma_load_bytes(void* target, const void* source, uint32_t bytes, Barrier& arrived) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(bytes), "r"(arrived.address())
               : "memory");
}

/// Starts a bulk TMA copy of contiguous bytes into shared memory, with an eviction policy for the L2 cache.
HEDDLE_DEVICE void tma_load_bytes(void* target, const void* source, uint32_t bytes, Barrier& arrived, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(arrived.address()), "l"(policy)
      : "memory");
}

/// Starts a bulk TMA copy of contiguous bytes out of shared memory.
HEDDLE_DEVICE void tma_store_bytes(void* target, const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target), "r"(shared_address(source)),
               "r"(bytes)
               : "memory");
}

/// Starts a TMA reduction, which atomically adds floats in shared memory to floats in global memory.
HEDDLE_DEVICE void tma_reduce_add(void* target, const void* source, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

/// Commits the thread's earlier TMA stores and reductions as one group.
HEDDLE_DEVICE void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but the `kPending` latest groups of the warp's lanes have read their sources.
template <int kPending = 0>
HEDDLE_DEVICE void tma_wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

/// Waits until they have all written their targets too.
HEDDLE_DEVICE void tma_wait_for_targets() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  __syncwarp();
}

/// Returns the block's dynamic shared memory.
template <typename Storage>
HEDDLE_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= size_t{227} * 1024, "more shared memory than a Hopper block can have");
  extern __shared__ __align__(1024) unsigned char bytes[];
  return *reinterpret_cast<Storage*>(bytes);
}

}  // namespace heddle::cuda::hopper
