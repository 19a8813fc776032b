#pragma once

// The backward pass of wide heads cuts the scores into regions, whose P and dS fit a fixed amount of memory.

#include <heddle/cuda/attention/common/geometry.h>

#include <algorithm>
#include <cstdint>

namespace heddle::cuda::attention {

/// Regions are made of square tiles of this side. A tile that is hidden is neither written nor read.
inline constexpr int kRegionTile = kQueryPadding;

/// P and dS of this many scores take 192 MiB. With fewer, SMs stand idle at the end of each region.
inline constexpr int64_t kRegionScores = 3 << 24;

/// `batch_heads` counts (sequence, key head) pairs. Each includes all the query heads that read that key head.
struct Region {
  Range batch_heads;
  Range queries;
  Range keys;
};

/// All of a call's regions have these sizes. A head that does not fit is cut, and is alone in its regions.
struct Regions {
  int batch_heads = 0;
  int queries = 0;
  int keys = 0;

  static Regions of(const Geometry& geometry, int64_t budget = kRegionScores) {
    const auto side = [](int length, int parts) { return ceil_div(length, parts * kRegionTile) * kRegionTile; };
    Regions regions{1, side(geometry.max_queries, 1), side(geometry.max_keys, 1)};
    const auto scores = [&] { return regions.scores(geometry); };
    if (scores() <= budget) {
      regions.batch_heads = static_cast<int>(std::min<int64_t>(budget / scores(), geometry.batch_key_heads()));
      return regions;
    }
    // Square regions make the three gradients' tiles equally long.
    for (int down = 1, across = 1; scores() > budget && larger(regions.queries, regions.keys) > kRegionTile;) {
      if (regions.queries > kRegionTile && int64_t{geometry.heads_per_key_head} * regions.queries >= regions.keys) {
        regions.queries = side(geometry.max_queries, ++down);
      } else {
        regions.keys = side(geometry.max_keys, ++across);
      }
    }
    return regions;
  }

  [[nodiscard]] int64_t scores(const Geometry& geometry) const {
    return int64_t{batch_heads} * geometry.heads_per_key_head * queries * keys;
  }

  /// These return how many rows of dK (and as many of dV), and of dQ, have float32 accumulators that pass from one
  /// region to another.
  [[nodiscard]] HEDDLE_HOST_DEVICE int64_t carried_keys(const Geometry& geometry) const {
    return queries < geometry.max_queries ? keys : 0;
  }
  [[nodiscard]] int64_t carried_queries(const Geometry& geometry) const {
    const int64_t tiles = int64_t{geometry.heads_per_key_head} * ceil_div(geometry.max_queries, kRegionTile);
    return keys < geometry.max_keys ? tiles * kRegionTile : 0;
  }

  /// Queries change fastest, so that only one run of keys has unfinished gradients at a time.
  template <typename Visit>
  void for_each(const Geometry& geometry, Visit visit) const {
    const int count = geometry.batch_key_heads();
    for (int batch_head = 0; batch_head < count; batch_head += batch_heads) {
      for (int key = 0; key < geometry.max_keys; key += keys) {
        for (int query = 0; query < geometry.max_queries; query += queries) {
          visit(Region{{batch_head, smaller(batch_head + batch_heads, count)},
                       {query, smaller(query + queries, geometry.max_queries)},
                       {key, smaller(key + keys, geometry.max_keys)}});
        }
      }
    }
  }
};

}  // namespace heddle::cuda::attention
