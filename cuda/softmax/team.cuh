#pragma once

// The threads that share a row: part of a warp, a block, or on Hopper a cluster of blocks. Each keeps a few chunks of
// the row in registers, so that it is read once. What is left of a longer row is read twice.

#include <cooperative_groups.h>
#include <heddle/cuda/launch.cuh>
#include <heddle/cuda/softmax/launch.h>

#include <algorithm>
#include <bit>

namespace heddle::cuda::softmax {

inline constexpr int kChunk = 8;
inline constexpr int kMaxThreads = 512;

/// What a thread keeps: 64 bytes of each array, which is enough loads in flight to fill the memory bus.
template <typename Wide>
inline constexpr int kHeldChunks = sizeof(Wide) == 2 ? 4 : 2;

template <typename T>
using Chunk = Vector<T, kChunk>;

/// A chunk as 32-bit words. As an array of its elements, the compiler would give each a register of its own.
template <typename T>
struct PackedChunk {
  Vector<uint32_t, kChunk * sizeof(T) / 4> words{};

  [[nodiscard]] HEDDLE_DEVICE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words.values[i]);
    } else if constexpr (sizeof(T) == 2) {
      const float2 pair = unpack_pair<T>(words.values[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      return (words.values[i / 4] & (0xFFU << (8 * (i % 4)))) != 0 ? 1 : 0;
    }
  }

  /// Has the compiler forget what it has unpacked, which frees those registers.
  HEDDLE_DEVICE void repack() {
    for (uint32_t& word : words.values) asm volatile("" : "+r"(word));
  }
};

struct TeamShape {
  int threads = 1;  ///< in one block: a power of two up to a warp, or all of the block's
  int blocks = 1;

  static TeamShape of(int columns, int held_chunks) {
    constexpr int kMaxCluster = 8;
    // A row may start inside a chunk.
    const int chunks = columns % kChunk == 0 ? columns / kChunk : (columns / kChunk) + 2;
    const int threads = ceil_div(chunks, held_chunks);
    if (threads <= kWarpSize) {
      // Short rows get more lanes than they fill, so that a load covers whole sectors.
      return {.threads = static_cast<int>(std::bit_ceil(static_cast<unsigned>(larger(threads, smaller(chunks, 4)))))};
    }
    const int limit = device_attribute(cudaDevAttrClusterLaunch) != 0 ? kMaxCluster : 1;
    const int blocks = threads <= kMaxThreads ? 1 : smaller(ceil_div(threads, kMaxThreads / 2), limit);
    return {.threads = smaller(ceil_div(threads, blocks * kWarpSize) * kWarpSize, kMaxThreads), .blocks = blocks};
  }

  [[nodiscard]] Grid grid(int64_t lines) const {
    constexpr int kSharedBlock = 128;
    if (threads <= kWarpSize) return {.blocks = ceil_div<int64_t>(lines * threads, kSharedBlock), .threads = kSharedBlock};
    return {.blocks = lines * blocks, .threads = threads, .cluster = blocks};
  }
};

/// One thread's view of its team and its row. Chunks are aligned in memory, so a row's first and last may be partial.
class Team {
 public:
  HEDDLE_DEVICE Team(const Problem& problem, TeamShape shape) : shape_(shape) {
    int rank = 0;
    if (shape.threads <= kWarpSize) {
      line_ = ((int64_t{block_index()} * blockDim.x) + thread_index()) >> (__ffs(shape.threads) - 1);
      rank = thread_index() & (shape.threads - 1);
    } else {
      line_ = block_index() / shape.blocks;
      rank = (block_index() % shape.blocks * shape.threads) + thread_index();
    }
    // A team past the last row still takes part in its warp's shuffles.
    columns_ = line_ < problem.lines ? problem.columns : -kChunk;
    start_ = line_ * problem.columns;
    first_ = (rank * kChunk) - static_cast<int>(start_ & (kChunk - 1));
    visible_ = problem.causal ? smaller(static_cast<int>(line_ % problem.rows) + 1, columns_) : columns_;
  }

  [[nodiscard]] HEDDLE_DEVICE int64_t line() const { return line_; }
  [[nodiscard]] HEDDLE_DEVICE int columns() const { return columns_; }
  /// The columns that causality leaves.
  [[nodiscard]] HEDDLE_DEVICE int visible() const { return visible_; }
  /// Where this thread's chunk `number` starts; before column 0 for a partial first chunk.
  [[nodiscard]] HEDDLE_DEVICE int column(int number) const { return first_ + (number * shape_.threads * shape_.blocks * kChunk); }

  /// Zeros outside the row. A chunk that is not visible is not read.
  template <typename T>
  [[nodiscard]] HEDDLE_DEVICE PackedChunk<T> read(const void* array, int column) const {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;
    const Bits* const source = static_cast<const Bits*>(array) + start_ + column;
    PackedChunk<T> chunk;
    if (column >= visible_) return chunk;
    if (is_whole(column)) return *reinterpret_cast<const PackedChunk<T>*>(source);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const uint32_t bits = column + i >= 0 && column + i < columns_ ? source[i] : 0;
      chunk.words.values[i * sizeof(T) / 4] |= bits << (8 * (i * sizeof(T) % 4));
    }
    return chunk;
  }

  template <typename T>
  HEDDLE_DEVICE void write(void* array, int column, const Chunk<T>& chunk) const {
    T* const target = static_cast<T*>(array) + start_ + column;
    if (is_whole(column)) {
      *reinterpret_cast<Chunk<T>*>(target) = chunk;
      return;
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (column + i >= 0 && column + i < columns_) target[i] = chunk.values[i];
    }
  }

  /// Merges the team's values in a fixed order, for all of it. `Value{}` is neutral. Once in a kernel.
  template <typename Value>
  [[nodiscard]] HEDDLE_DEVICE Value reduce(Value value) const {
    if (shape_.threads <= kWarpSize) return value.over_lanes(shape_.threads);
    __shared__ Value by_warp[kMaxThreads / kWarpSize];
    value = value.over_lanes(kWarpSize);
    if (lane_index() == 0) by_warp[thread_index() / kWarpSize] = value;
    __syncthreads();
    value = (lane_index() < shape_.threads / kWarpSize ? by_warp[lane_index()] : Value{}).over_lanes(kWarpSize);
#if __CUDA_ARCH__ >= 900
    if (shape_.blocks > 1) {
      __shared__ Value by_block;
      if (thread_index() == 0) by_block = value;
      const auto cluster = cooperative_groups::this_cluster();
      cluster.sync();  // Every block's value is written.
      value = (lane_index() < shape_.blocks ? *cluster.map_shared_rank(&by_block, lane_index()) : Value{}).over_lanes(kWarpSize);
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
#endif
    return value;
  }

  /// Keeps a block alive until the others have read its value.
  HEDDLE_DEVICE void leave() const {
#if __CUDA_ARCH__ >= 900
    if (shape_.blocks > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

 private:
  [[nodiscard]] HEDDLE_DEVICE bool is_whole(int column) const { return column >= 0 && column + kChunk <= columns_; }

  TeamShape shape_;
  int64_t line_;
  int64_t start_;
  int columns_;
  int visible_;
  int first_;
};

/// Calls `body<Wide, T>()`.
template <typename Body>
void with_types(const Problem& problem, Body body) {
  with_float_type(problem.type, [&]<typename T>() {
    problem.wide_type == problem.type ? body.template operator()<T, T>() : body.template operator()<float, T>();
  });
}

}  // namespace heddle::cuda::softmax
