#pragma once

#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::gemm {

/// A thread's place in a block that sums some columns over one part of a matrix's rows. `kLanes` threads lie
/// side by side, each with a vector.
template <int kThreads, int kLanes, int kVectorSize>
struct Strip {
  static constexpr int kSize = kVectorSize;
  static constexpr int kColumns = kLanes * kSize;
  static constexpr int kRowsAtOnce = kThreads / kLanes;
  using Sums = Vector<float, kSize>;

  static Grid grid(int64_t rows, int64_t width, int64_t part_rows) {
    return {ceil_div(rows, part_rows) * ceil_div<int64_t>(width, kColumns), kThreads};
  }

  HEDDLE_DEVICE Strip(int64_t rows, int64_t all_columns, int64_t part_rows, int block = block_index())
      : width(all_columns) {
    const auto strips = static_cast<int>(ceil_div<int64_t>(width, kColumns));
    part = block / strips;
    first_column = int64_t{block % strips} * kColumns;
    column = first_column + (thread_index() % kLanes * kSize);
    first_row = (part * part_rows) + (thread_index() / kLanes);
    end_row = column < width ? min((part + 1) * part_rows, rows) : 0;
  }

  /// Adds up the threads' sums in a fixed order, and calls `store(column, sum)` once for each of the strip's columns.
  template <typename Store>
  HEDDLE_DEVICE void reduce(Sums sums, Store store) const {
    __shared__ Sums by_warp[kThreads / kWarpSize][kLanes];
    for (float& sum : sums.values) {
      for (int distance = kLanes; distance < kWarpSize; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    __syncthreads();  // An earlier call has read the warps' sums.
    if (lane_index() < kLanes) by_warp[thread_index() / kWarpSize][lane_index()] = sums;
    __syncthreads();
    const int own = thread_index();
    if (own >= kColumns || first_column + own >= width) return;
    Vector<float, 1> total{};
    for (const auto& of_warp : by_warp) total.values[0] += of_warp[own / kSize].values[own % kSize];
    store(first_column + own, total);
  }

  int64_t width;
  int part;
  int64_t first_column;  ///< the block's
  int64_t column;
  int64_t first_row;  ///< A thread takes every kRowsAtOnce-th row from here.
  int64_t end_row;
};

}  // namespace heddle::cuda::gemm
