#pragma once

// This prepass sorts the tiles of a `keep` into empty, full and partial ones. It stores no bits, since those would be
// quadratic in size: the mainloops evaluate `keep` again in the partial tiles.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/attention/expressions/generated.cuh>

namespace heddle::cuda::attention {

inline constexpr int kKeepSummaryWarps = 16;

/// A block takes a row of tiles, a warp one tile at a time, and a lane two of its keys.
template <typename Rules>
__global__ void __launch_bounds__(kKeepSummaryWarps* kWarpSize)
    summarize_keep_kernel(const __grid_constant__ ForwardParams params) {
  const Expressions& expressions = params.scores.expressions;
  const int query_tiles = ceil_div(params.geometry.max_queries, kMaskTile);
  const int heads = expressions.keep.head_stride != 0 ? params.geometry.heads : 1;
  const int query = block_index() % query_tiles * kMaskTile;
  const int head = block_index() / query_tiles % heads;
  const Sequence sequence = params.geometry.sequence(block_index() / query_tiles / heads);
  const int rows = smaller(sequence.query_length - query, kMaskTile);

  const Range tiles = sequence.keys_seen_by({query, query + kMaskTile}).in_tiles(kMaskTile);
  for (int tile = tiles.begin + warp_index(); tile < tiles.end; tile += kKeepSummaryWarps) {
    const auto top_of = [&](int column) {
      const int key = smaller((tile * kMaskTile) + column, sequence.key_length - 1);
      return Point::of(expressions, sequence, head, query, key);
    };
    const Point tops[2] = {top_of(lane_index()), top_of(kWarpSize + lane_index())};
    TileFlags flags = 0;
#pragma unroll 8
    for (int row = 0; row < rows; ++row) {
      for (const Point& top : tops) flags |= Rules::keep(top.moved(row, 0)) ? kVisible : kUnkept;
    }
    flags = __reduce_or_sync(kAllLanes, flags);
    if (lane_index() == 0) expressions.keep.at(sequence, head, query, tile * kMaskTile) = flags;
  }
}

}  // namespace heddle::cuda::attention
