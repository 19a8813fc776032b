#pragma once

// The tiles in shared memory that every GPU from Ampere on can use, and the cp.async copies and stores that move data
// in and out of them.

#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda::sm80 {

/// A block may have this much shared memory on consumer cards.
inline constexpr size_t kMaxSharedBytes = size_t{99} * 1024;

/// Returns the block's dynamic shared memory.
template <typename Storage>
HEDDLE_DEVICE Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kMaxSharedBytes, "more shared memory than a block of a consumer card can have");
  extern __shared__ __align__(128) unsigned char sm80_bytes[];
  return *reinterpret_cast<Storage*>(sm80_bytes);
}

/// Reads the thread's index anew, so that the compiler does not compute addresses ahead of the mainloop and spill them.
HEDDLE_DEVICE int fresh_thread_index() {
  int index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

/// Starts the copy of 16 bytes, which arrive as zeros unless they exist.
HEDDLE_DEVICE void load_chunk(void* target, const void* source, bool exists = true) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent;}" ::"r"(
          shared_address(target)),
      "l"(source), "r"(exists ? 1 : 0)
      : "memory");
}

/// Starts the copy of 16 bytes, or of zeros unless they exist, with an eviction policy for the L2 cache.
HEDDLE_DEVICE void load_chunk(void* target, const void* source, bool exists, uint64_t policy) {
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, "
      "%3;}" ::"r"(shared_address(target)),
      "l"(source), "r"(exists ? 1 : 0), "l"(policy)
      : "memory");
}

/// Starts the copy of 4 bytes, which must exist.
HEDDLE_DEVICE void load_word(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

/// The block's `kThreads` start to copy an object from global memory.
template <int kThreads, typename Object>
HEDDLE_DEVICE void load_object(Object& target, const Object& source) {
  constexpr int kBytes = sizeof(Object);
  static_assert(alignof(Object) >= 16);
  const int first = 16 * fresh_thread_index();
#pragma unroll
  for (int offset = 0; offset < kBytes; offset += 16 * kThreads) {
    if (offset + (16 * kThreads) > kBytes && first + offset >= kBytes) return;
    load_chunk(reinterpret_cast<char*>(&target) + first + offset,
               reinterpret_cast<const char*>(&source) + first + offset);
  }
}

HEDDLE_DEVICE void wait_for_own_loads() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Waits for all of the block's copies. It also orders all earlier reads of shared memory before the next copies.
HEDDLE_DEVICE void wait_for_loads() {
  wait_for_own_loads();
  __syncthreads();
}

/// Makes the thread's copies since the last call one group.
HEDDLE_DEVICE void commit_loads() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Does what `wait_for_loads` does, but leaves the `kPending` latest groups on their way.
template <int kPending>
HEDDLE_DEVICE void wait_for_committed_loads() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncthreads();
}

/// Rows in global memory, from some corner on. `columns` is a multiple of 8.
template <typename T>
struct Rows {
  T* corner;
  int64_t stride;
  int count;
  int columns;

  [[nodiscard]] HEDDLE_DEVICE Rows from(int row, int column = 0) const {
    return {corner + (row * stride) + column, stride, count - row, columns - column};
  }
};

/// The tile is row-major, and any eight rows have a column's chunks of 16 bytes in different banks. Rows of whole lines
/// are swizzled for that, since cp.async is fastest when it copies a line to a line. Others have a chunk of padding,
/// whose addresses take fewer registers.
template <typename T, int kRows, int kColumns, bool kIsSwizzled = sizeof(T) == 2 && kColumns % 64 == 0>
struct Tile {
  static constexpr int kChunk = 16 / sizeof(T);
  static constexpr int kRowChunks = kColumns / kChunk;

  alignas(kIsSwizzled ? 128 : 16) T rows[kRows][kColumns + (kIsSwizzled ? 0 : kChunk)];

  [[nodiscard]] HEDDLE_DEVICE const T* at(int row, int column) const {
    return &rows[row][kIsSwizzled ? (column & ~63) + ((column & 63) ^ ((row & 7) * kChunk)) : column];
  }
  HEDDLE_DEVICE T* at(int row, int column) { return const_cast<T*>(static_cast<const Tile*>(this)->at(row, column)); }

  template <int kCount>
  [[nodiscard]] HEDDLE_DEVICE const Tile<T, kCount, kColumns, kIsSwizzled>& rows_from(int row) const {
    static_assert(kCount <= kRows);
    return reinterpret_cast<const Tile<T, kCount, kColumns, kIsSwizzled>&>(rows[row]);
  }

  /// The block's `kThreads` start to copy `kCount` rows to `tile_row`, under a cache `policy` if there is one.
  template <int kThreads, int kCount = kRows, typename... Policy>
  HEDDLE_DEVICE void load(const Rows<T>& source, int tile_row = 0, Policy... policy) {
    constexpr int kRowsAtOnce = kThreads / kRowChunks;
    const int thread = fresh_thread_index();
    const int row = thread / kRowChunks;
    const int column = thread % kRowChunks * kChunk;
    const int remaining = column < source.columns ? source.count - row : 0;
    const T* next = source.corner + (row * source.stride) + column;
#pragma unroll 8
    for (int down = 0; down < kCount; down += kRowsAtOnce, next += kRowsAtOnce * source.stride) {
      if (kCount % kRowsAtOnce != 0 && row + down >= kCount) return;
      load_chunk(at(tile_row + row + down, column), next, down < remaining, policy...);
    }
  }

  /// Writes a warp's fragment to the start of the rows from `row`.
  template <int kWidth>
  HEDDLE_DEVICE void write(int row, const Fragment<kWidth>& fragment) {
    const Lane lane;
    for_each_pair<kWidth>([&](int group, int half) {
      store_pair(at(row + lane.row(half), lane.column(group, 0)), fragment.at(group, half, 0),
                 fragment.at(group, half, 1));
    });
  }

  template <int kWidth>
  HEDDLE_DEVICE void write(int row, PackedFragment<kWidth> fragment, int column = 0) {
    const Lane lane;
    for_each_pair<kWidth>([&](int group, int half) {
      *reinterpret_cast<uint32_t*>(at(row + lane.row(half), column + lane.column(group, 0))) = fragment.at(group, half);
    });
  }

  /// Stores a warp's fragment to global memory in whole lines, by way of the rows from `row`, which no other warp may
  /// use.
  template <int kWidth>
  HEDDLE_DEVICE void store(int row, const Fragment<kWidth>& fragment, const Rows<T>& target) {
    constexpr int kChunks = kWidth / kChunk;
    __syncwarp();
    write(row, fragment);
    __syncwarp();
    constexpr int kRowsAtOnce = larger(kWarpSize / kChunks, 1);
    const int lane = Lane().index;
    const int first = lane / kChunks;
#pragma unroll
    for (int across = 0; across < kChunks; across += kWarpSize) {
      const int column = (across + (lane % kChunks)) * kChunk;
      const int remaining = column < target.columns ? target.count - first : 0;
      T* next = target.corner + (first * target.stride) + column;
      // Without this hint, each read of the tile would wait for the store before it.
      __builtin_assume(__isGlobal(next));
#pragma unroll 4
      for (int down = 0; down < kFragmentRows; down += kRowsAtOnce, next += kRowsAtOnce * target.stride) {
        const uint4 chunk = *reinterpret_cast<const uint4*>(at(row + first + down, column));
        if (down < remaining) *reinterpret_cast<uint4*>(next) = chunk;
      }
    }
  }
};

}  // namespace heddle::cuda::sm80
