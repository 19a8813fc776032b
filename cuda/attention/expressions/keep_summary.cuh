#pragma once

// The prepass that sorts the tiles of a `keep` into empty, full and partial ones. It stores no bits, since those would
// be quadratic in size: the mainloops evaluate `keep` again in the partial tiles.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/attention/expressions/generated.cuh>

namespace heddle::cuda::attention {

inline constexpr int kKeepSummaryWarps = 4;

/// Returns how many blocks share a row of tiles, so that each warp has a few of them.
HEDDLE_HOST_DEVICE int keep_summary_parts(const Geometry& geometry) {
  return ceil_div(geometry.max_keys, 4 * kKeepSummaryWarps * kMaskTile);
}

/// A warp takes a tile at a time. A lane has 16 of its queries and 8 of its keys, which share the most arithmetic.
template <typename Rules>
__global__ void __launch_bounds__(kKeepSummaryWarps* kWarpSize)
    summarize_keep_kernel(const __grid_constant__ ForwardParams params) {
  constexpr int kRows = 16;
  constexpr int kColumns = 8;
  const Expressions& expressions = params.scores.expressions;
  int number = block_index();
  const auto take = [&](int count) {
    const int digit = number % count;
    number /= count;
    return digit;
  };
  const int parts = keep_summary_parts(params.geometry);
  const int first_tile = (take(parts) * kKeepSummaryWarps) + warp_index();
  const int query = take(ceil_div(params.geometry.max_queries, kMaskTile)) * kMaskTile;
  const int head = take(expressions.keep.head_stride != 0 ? params.geometry.heads : 1);
  const Sequence sequence = params.geometry.sequence(number);

  const Range tiles = sequence.keys_seen_by({query, query + kMaskTile}).in_tiles(kMaskTile);
  for (int tile = tiles.begin + first_tile; tile < tiles.end; tile += parts * kKeepSummaryWarps) {
    int kept = 0;
#pragma unroll 4
    for (int row = 0; row < kRows; ++row) {
      const int own_query = smaller(query + (lane_index() / kColumns * kRows) + row, sequence.query_length - 1);
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const int key = (tile * kMaskTile) + (column * kColumns) + (lane_index() % kColumns);
        const Point first = Point::of(expressions, sequence, head, own_query, 0);
        if (Rules::keep(first.moved(0, smaller(key, sequence.key_length - 1)))) ++kept;
      }
    }
    const TileFlags flags =
        __reduce_or_sync(kAllLanes, (kept > 0 ? kVisible : 0) | (kept < kRows * kColumns ? kUnkept : 0));
    if (lane_index() == 0) expressions.keep.at(sequence, head, query, tile * kMaskTile) = flags;
  }
}

}  // namespace heddle::cuda::attention
