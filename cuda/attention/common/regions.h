#pragma once

// How the backward pass of wide heads cuts the scores into regions that fit a fixed amount of memory.

#include <heddle/cuda/attention/common/geometry.h>

#include <algorithm>
#include <cstdint>

namespace heddle::cuda::attention {

/// Regions are made of square tiles of this side. A tile that is hidden is neither written nor read.
inline constexpr int kRegionTile = kQueryPadding;

/// P and dS of this many scores take 192 MiB. With fewer, processors stand idle at the end of each region.
inline constexpr int64_t kRegionScores = 3 << 24;

/// A matrix is one key head of one sequence, with all query heads that read it.
struct Region {
  Range matrices;
  Range queries;
  Range keys;
};

/// The sizes that all of a call's regions have. A matrix that does not fit is cut, and alone in its regions.
struct Regions {
  int matrices = 0;
  int queries = 0;
  int keys = 0;

  static Regions of(const Geometry& geometry, int64_t budget = kRegionScores) {
    const auto side = [](int length, int parts) { return ceil_div(length, parts * kRegionTile) * kRegionTile; };
    Regions regions{1, side(geometry.max_queries, 1), side(geometry.max_keys, 1)};
    const auto scores = [&] { return regions.scores(geometry); };
    if (scores() <= budget) {
      regions.matrices = static_cast<int>(std::min<int64_t>(budget / scores(), geometry.key_matrices()));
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
    return int64_t{matrices} * geometry.heads_per_key_head * queries * keys;
  }

  /// The rows of dK (and as many of dV), and of dQ, whose float32 sums pass from one region to another.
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
    const int count = geometry.key_matrices();
    for (int matrix = 0; matrix < count; matrix += matrices) {
      for (int key = 0; key < geometry.max_keys; key += keys) {
        for (int query = 0; query < geometry.max_queries; query += queries) {
          visit(Region{{matrix, smaller(matrix + matrices, count)},
                       {query, smaller(query + queries, geometry.max_queries)},
                       {key, smaller(key + keys, geometry.max_keys)}});
        }
      }
    }
  }
};

}  // namespace heddle::cuda::attention
