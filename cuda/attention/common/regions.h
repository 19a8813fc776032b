#pragma once

// The backward pass of wide heads cuts the scores into regions, whose P and dS fit a fixed amount of memory.

#include <heddle/cuda/attention/common/geometry.h>

#include <algorithm>
#include <cstdint>

namespace heddle::cuda::attention {

/// Regions are made of square tiles of this side. A tile that is hidden is neither written nor read.
inline constexpr int kRegionTile = kQueryPadding;

/// Returns the most scores in a region. P and dS take 192 MiB, or up to 256 where that is no more than twice the
/// queries' memory. With fewer scores, SMs stand idle at the end of each region.
inline int64_t region_budget(int64_t query_elements) { return std::clamp<int64_t>(query_elements, 3 << 24, 4 << 24); }

struct Region {
  Range batch_heads;  ///< (sequence, key head) pairs
  Range members;      ///< the region's share of the query heads that read each key head
  Range queries;
  Range keys;

  /// Returns the region's (sequence, query head) pairs, which are consecutive.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range query_heads(const Geometry& geometry) const {
    const int group = geometry.heads_per_key_head;
    return {(batch_heads.begin * group) + members.begin, ((batch_heads.end - 1) * group) + members.end};
  }
};

/// All of a call's regions have these sizes. A key head that does not fit is cut, and is alone in its regions.
struct Regions {
  int batch_heads = 0;
  int members = 0;
  int queries = 0;
  int keys = 0;

  static Regions of(const Geometry& geometry, int64_t budget) {
    const auto side = [](int length, int parts) { return ceil_div(length, parts * kRegionTile) * kRegionTile; };
    const int group = geometry.heads_per_key_head;
    Regions regions{1, group, side(geometry.max_queries, 1), side(geometry.max_keys, 1)};
    const auto scores = [&] { return regions.scores(); };
    if (scores() <= budget) {
      regions.batch_heads = static_cast<int>(std::min<int64_t>(budget / scores(), geometry.batch_key_heads()));
      return regions;
    }
    // Square regions make the three gradients' tiles equally long, so query heads are cut first.
    for (int parts = 2; scores() > budget && regions.members > 1; ++parts) regions.members = ceil_div(group, parts);
    for (int down = 1, across = 1; scores() > budget && larger(regions.queries, regions.keys) > kRegionTile;) {
      if (regions.queries > kRegionTile && regions.queries >= regions.keys) {
        regions.queries = side(geometry.max_queries, ++down);
      } else {
        regions.keys = side(geometry.max_keys, ++across);
      }
    }
    return regions;
  }

  [[nodiscard]] int64_t scores() const { return int64_t{batch_heads} * members * queries * keys; }

  /// `carried_keys` and `carried_queries` count the rows of dK (and as many of dV), and of dQ, that have float32
  /// accumulators that pass from one region to another.
  [[nodiscard]] HEDDLE_HOST_DEVICE int64_t carried_keys(const Geometry& geometry) const {
    return queries < geometry.max_queries || members < geometry.heads_per_key_head ? keys : 0;
  }
  [[nodiscard]] int64_t carried_queries(const Geometry& geometry) const {
    const int64_t tiles = int64_t{geometry.heads_per_key_head} * ceil_div(geometry.max_queries, kRegionTile);
    return keys < geometry.max_keys ? tiles * kRegionTile : 0;
  }

  /// Queries and their heads change fastest, so that only one run of keys has unfinished gradients at a time.
  template <typename Visit>
  void for_each(const Geometry& geometry, Visit visit) const {
    const int count = geometry.batch_key_heads();
    for (int batch_head = 0; batch_head < count; batch_head += batch_heads) {
      for (int key = 0; key < geometry.max_keys; key += keys) {
        for (int member = 0; member < geometry.heads_per_key_head; member += members) {
          for (int query = 0; query < geometry.max_queries; query += queries) {
            visit(Region{{batch_head, smaller(batch_head + batch_heads, count)},
                         {member, smaller(member + members, geometry.heads_per_key_head)},
                         {query, smaller(query + queries, geometry.max_queries)},
                         {key, smaller(key + keys, geometry.max_keys)}});
          }
        }
      }
    }
  }
};

}  // namespace heddle::cuda::attention
