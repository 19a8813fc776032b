#pragma once

// The order in which persistent blocks take work, and how backward divides it.

#include <heddle/cuda/portable.h>

#include <algorithm>
#include <cstdint>

namespace heddle::cuda::attention {

/// Numbers the tiles of all matrices, which go in groups. In a group, every matrix's tile 0 comes first, then every
/// tile 1, so that the longest tiles can start first. After `lead` of those, the rest go matrix by matrix.
struct Schedule {
  int matrices = 0;
  int tiles = 0;  ///< per matrix
  int group = 1;
  int lead = 0;

  struct Item {
    int matrix;
    int tile;
  };

  /// Groups whose streamed operands fit in the L2 cache together. `streamed_bytes` is what one matrix's tiles read.
  static Schedule of(int matrices, int tiles, int64_t streamed_bytes, bool uneven_tiles) {
    constexpr int64_t kCacheBudget = 16 << 20;  // data is held in both halves of a 50 MB cache
    const int64_t fitting = std::clamp<int64_t>(kCacheBudget / std::max<int64_t>(streamed_bytes, 1), 1, matrices);
    return {matrices, tiles, uneven_tiles ? equal_groups(matrices, static_cast<int>(fitting)) : 1, tiles};
  }

  /// For block lists, of which a few are often far longer than all of a matrix's share of a processor. Only those few
  /// lead, since they read their matrix's operands long before the others do.
  static Schedule of_lists(int matrices, int tiles) {
    constexpr int kGroup = 16;
    constexpr int kTilesPerLeader = 32;
    return {matrices, tiles, equal_groups(matrices, kGroup), ceil_div(tiles, kTilesPerLeader)};
  }

  /// A small last group would start its longest tiles late.
  static int equal_groups(int matrices, int largest) { return ceil_div(matrices, ceil_div(matrices, largest)); }

  [[nodiscard]] HEDDLE_HOST_DEVICE int size() const { return matrices * tiles; }

  [[nodiscard]] HEDDLE_HOST_DEVICE Item item(int number) const {
    const int first = number / (group * tiles) * group;
    const int members = smaller(group, matrices - first);
    const int within = number - (first * tiles);
    const bool leads = within < members * lead;
    const int index = leads ? within : within - (members * lead);
    const int period = leads ? members : tiles - lead;
    return leads ? Item{first + (index % period), index / period}
                 : Item{first + (index / period), lead + (index % period)};
  }
};

/// How many parts to cut each of `items` runs of `steps` query tiles into, so that few items still fill the GPU.
inline int choose_splits(int64_t items, int steps, int processors) {
  constexpr int kStepsPerPart = 3;  // what loading keys and storing their gradients costs, in steps
  constexpr int64_t kMaxWaves = 3;  // bounds the memory of the parts' sums
  const auto cost = [&](int splits) {
    return ceil_div<int64_t>(items * splits, processors) * (ceil_div(steps, splits) + kStepsPerPart) +
           (splits > 1 ? kStepsPerPart : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= steps && items * splits <= kMaxWaves * processors; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

}  // namespace heddle::cuda::attention
