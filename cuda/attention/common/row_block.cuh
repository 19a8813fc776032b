#pragma once

// The backward preprocess and the conversion of dQ divide the queries into these blocks. Both are bound by memory
// bandwidth.

#include <heddle/cuda/attention/common/schedule.h>
#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda::attention {

/// A RowBlock is some queries of one head. A `batch_head` is a (sequence, query head) pair.
struct RowBlock {
  static constexpr int kRows = kQueryPadding;
  static constexpr int kStrips = kRows / kStrip;
  /// In a kernel with a thread block for each RowBlock, a warp takes two strips.
  static constexpr int kWarpStrips = 2;
  static constexpr int kThreads = kStrips / kWarpStrips * kWarpSize;

  Sequence sequence;
  int head;
  int start;

  HEDDLE_HOST_DEVICE static int per_head(int queries) { return ceil_div(queries, kRows); }

  HEDDLE_DEVICE static RowBlock of_head(const ForwardParams& params, int batch_head, int number) {
    const auto [index, head] = params.batch_head(batch_head, params.geometry.heads);
    return {params.geometry.sequence(index), head, number * kRows};
  }

  /// Orders the blocks of the first `batch_heads`. A few heads vary fastest, as they do in a projection's output.
  static Schedule schedule(const Geometry& geometry, int batch_heads) {
    constexpr int kNeighbours = 16;
    return {batch_heads, per_head(geometry.max_queries), {kNeighbours}};
  }

  HEDDLE_DEVICE static RowBlock of_schedule(const ForwardParams& params, const Schedule& schedule, int number) {
    const Schedule::Item item = schedule.item(number);
    return of_head(params, item.batch_head, item.tile);
  }

  [[nodiscard]] HEDDLE_DEVICE bool is_empty() const { return start >= sequence.query_length; }

  /// Calls `visit(query)` for each of the warp's strips that has a query.
  template <typename Visit>
  HEDDLE_DEVICE void for_each_own_strip(Visit visit) const {
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip) {
      const int query = start + (((warp_index() * kWarpStrips) + strip) * kStrip);
      if (query < sequence.query_length) visit(query);
    }
  }
};

}  // namespace heddle::cuda::attention
