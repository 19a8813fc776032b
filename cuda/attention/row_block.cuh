#pragma once

// How the passes before and after a main backward kernel divide the queries. They are bound by memory bandwidth.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/launch.cuh>

namespace heddle::cuda::attention {

/// The 64 queries of one head that a block takes. Heads vary fastest, as they do in a projection's output.
struct RowBlock {
  static constexpr int kRows = 64;
  static constexpr int kThreads = kRows / kStrip * kWarpSize;

  Sequence sequence;
  int head;
  int start;

  HEDDLE_HOST_DEVICE static int per_sequence(const Geometry& geometry) {
    return ceil_div(geometry.max_queries, kQueryPadding) * (kQueryPadding / kRows);
  }

  static Grid grid(const Geometry& geometry) {
    return {.blocks = int64_t{geometry.sequences} * per_sequence(geometry) * geometry.heads, .threads = kThreads};
  }

  HEDDLE_DEVICE RowBlock(const Geometry& geometry, int number)
      : sequence(geometry.sequence(number / geometry.heads / per_sequence(geometry))),
        head(number % geometry.heads),
        start(number / geometry.heads % per_sequence(geometry) * kRows) {}

  [[nodiscard]] HEDDLE_DEVICE int warp_start() const { return start + (thread_index() / kWarpSize * kStrip); }
};

}  // namespace heddle::cuda::attention
