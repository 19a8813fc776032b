#pragma once

// A team is the threads that share a row: part of a warp, a block, or on Hopper a cluster of blocks. They pass over the
// row twice.

#include <heddle/cuda/softmax/launch.h>
#include <heddle/cuda/ptx/hopper/cluster.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <bit>

namespace heddle::cuda::softmax {

inline constexpr int kChunk = 8;
inline constexpr int kMaxThreads = 512;
inline constexpr int kMaxCluster = 8;

template <typename T>
using Chunk = Vector<T, kChunk>;

/// Divides in 32 bits where that is enough, which is several times as fast.
HEDDLE_DEVICE int64_t quotient(int64_t dividend, int divisor) {
  return dividend >> 32 == 0 ? static_cast<uint32_t>(dividend) / static_cast<uint32_t>(divisor) : dividend / divisor;
}

struct TeamShape {
  int threads = 1;  ///< the team's threads in one block: a power of two up to a warp, or all of the block's
  int blocks = 1;
  int staged = 1;  ///< chunks that each thread keeps in shared memory between the passes
  int chunk_bytes = 0;
  int alignment = kChunk;      ///< the alignment of the first thread's chunk in memory, in elements
  bool starts_at_end = false;  ///< The first blocks take the last rows.

  /// `element_bytes` counts all arrays that are read.
  static TeamShape of(const Problem& problem, int element_bytes) {
    const int columns = problem.columns;
    constexpr int kBytesPerThread = 128;  // So many loads in flight fill the memory bus.
    constexpr int kUsualThreads = 256;    // Smaller blocks overlap their passes better.
    constexpr int kMinLanes = 8;          // The loads of so many lanes cover a cache line.
    static_assert(kMaxThreads * kBytesPerThread < 99 * 1024,
                  "more shared memory than a block of a consumer card can have");
    TeamShape shape{.chunk_bytes = kChunk * element_bytes};
    const int most = larger(kBytesPerThread / shape.chunk_bytes, 1);
    // A row may start inside a chunk. In a long one, each warp then still takes whole cache lines.
    constexpr int kLongRow = 4096;
    const bool is_ragged = columns % kChunk != 0;
    if (is_ragged && columns >= kLongRow) shape.alignment = 64;
    const int chunks = ceil_div(columns + (is_ragged ? shape.alignment - 1 : 0), kChunk);
    const int threads = larger(ceil_div(chunks, most), smaller(chunks, kMinLanes));
    if (threads <= kWarpSize) {
      shape.threads = static_cast<int>(std::bit_ceil(static_cast<unsigned>(threads)));
    } else {
      shape.blocks = problem.may_cluster && device_attribute(cudaDevAttrClusterLaunch) != 0
                         ? smaller(ceil_div(threads, kUsualThreads), kMaxCluster)
                         : 1;
      shape.threads = smaller(ceil_div(threads, shape.blocks * kWarpSize) * kWarpSize, kMaxThreads);
    }
    shape.staged = smaller(ceil_div(chunks, shape.threads * shape.blocks), most);
    return shape;
  }

  /// Returns whether all chunks of a row are whole, and staged.
  [[nodiscard]] bool is_regular(int columns) const {
    return columns % kChunk == 0 && columns <= threads * blocks * staged * kChunk;
  }

  [[nodiscard]] Grid grid(int64_t lines) const {
    // Small blocks wait less for their slowest warp, but each must be worth starting.
    const int shared_block = staged >= 4 ? 64 : 128;
    const bool shares = threads <= kWarpSize;
    const int block = shares ? shared_block : threads;
    return {.blocks = shares ? ceil_div<int64_t>(lines * threads, block) : lines * blocks,
            .threads = block,
            .shared_bytes = static_cast<size_t>(block) * staged * chunk_bytes,
            .cluster = blocks};
  }
};

/// One thread's view of its team and its row. Chunks are aligned in memory, so a row's first and last may
/// be partial.
class Team {
 public:
  /// A kernel that passes a constant true for `is_regular` loses half of its instructions.
  HEDDLE_DEVICE Team(const Problem& problem, TeamShape shape, bool is_regular)
      : shape_(shape), is_regular_(is_regular) {
#if __CUDA_ARCH__ >= 900
    if (shape.blocks > 1) hopper::ClusterExchange::open();
#endif
    const int block = shape.starts_at_end ? static_cast<int>(gridDim.x) - 1 - block_index() : block_index();
    int rank = 0;
    if (shape.threads <= kWarpSize) {
      line_ = ((int64_t{block} * blockDim.x) + thread_index()) >> (__ffs(shape.threads) - 1);
      rank = thread_index() & (shape.threads - 1);
    } else {
      line_ = block / shape.blocks;
      rank = (block % shape.blocks * shape.threads) + thread_index();
    }
    // A team past the last row still takes part in its warp's shuffles.
    columns_ = line_ < problem.lines ? problem.columns : -shape.alignment;
    start_ = line_ * problem.columns;
    rest_ = static_cast<int>(min((problem.lines - line_) * problem.columns, kMaxSize + kChunk));
    first_ = (rank * kChunk) - (is_regular ? 0 : static_cast<int>(start_ & (shape.alignment - 1)));
    __builtin_assume(!is_regular || first_ >= 0);
    visible_ = problem.causal
                   ? smaller(static_cast<int>(line_ - (quotient(line_, problem.rows) * problem.rows)) + 1, columns_)
                   : columns_;
  }

  [[nodiscard]] HEDDLE_DEVICE int64_t line() const { return line_; }
  [[nodiscard]] HEDDLE_DEVICE int columns() const { return columns_; }
  /// Returns how many columns causality leaves.
  [[nodiscard]] HEDDLE_DEVICE int visible() const { return visible_; }
  [[nodiscard]] HEDDLE_DEVICE int staged() const { return shape_.staged; }
  [[nodiscard]] HEDDLE_DEVICE int64_t start() const { return start_; }
  [[nodiscard]] HEDDLE_DEVICE bool is_whole(int column) const {
    return is_regular_ || (column >= 0 && column + kChunk <= columns_);
  }
  [[nodiscard]] HEDDLE_DEVICE bool is_in_array(int column) const { return column + kChunk <= rest_; }
  [[nodiscard]] HEDDLE_DEVICE bool is_regular() const { return is_regular_; }

  /// Calls `visit(number, column)` for this thread's chunks that start before `end`. The first may start before 0.
  template <typename Visit>
  HEDDLE_DEVICE void for_each_chunk(int end, Visit visit) const {
    const int step = shape_.threads * shape_.blocks * kChunk;
#pragma unroll 1
    for (int number = 0, column = first_; column < end; ++number, column += step) visit(number, column);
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

  /// Merges the team's values in a fixed order, and gives all its threads the result. `Value{}` is neutral. A kernel
  /// may call this only once.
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
      __shared__ Value by_block[kMaxCluster];
      hopper::ClusterExchange::gather(value, by_block, shape_.blocks);
      value = (lane_index() < shape_.blocks ? by_block[lane_index()] : Value{}).over_lanes(kWarpSize);
    }
#endif
    return value;
  }

 private:
  TeamShape shape_;
  bool is_regular_;
  int64_t line_;
  int64_t start_;
  int columns_;
  int rest_;  ///< the elements from the row's start to the array's end, as far as they matter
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
