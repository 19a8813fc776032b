#pragma once

// The order in which persistent blocks take work, and how backward divides it.

#include <heddle/cuda/attention/common/geometry.h>

#include <algorithm>
#include <cstdint>

namespace heddle::cuda::attention {

/// Numbers the tiles of all matrices, which go in groups.
struct Schedule {
  /// The first `lead` tiles of each of its matrices come first, so that the longest can start first. Then each matrix
  /// has a `run` of tiles, in turn.
  struct Group {
    int matrices = 1;
    int lead = 1;
    int run = 1;
  };

  struct Item {
    int matrix;
    int tile;
  };

  int matrices = 0;
  int tiles = 0;  ///< per matrix
  Group usual{};
  Group last{.matrices = 0};  ///< The group before it takes what is left, and may be small.

  /// For tiles that get shorter and shorter, on so many `blocks` at once. A matrix's tiles read `streamed_bytes`.
  static Schedule of_uneven(int matrices, int tiles, int64_t streamed_bytes, int blocks) {
    constexpr int64_t kCacheBudget = 16 << 20;  // data is held in both halves of a 50 MB cache
    const auto fitting =
        static_cast<int>(std::clamp<int64_t>(kCacheBudget / std::max<int64_t>(streamed_bytes, 1), 1, matrices));
    // The last group must keep all blocks busy for as long as its longest tiles take, which is twice the average. If it
    // then exceeds the cache, a run's tiles still share what they read. After many waves, that gains nothing.
    constexpr int kManyWaves = 12;
    constexpr int kRuns = 8;
    const int last = smaller(ceil_div(2 * blocks, tiles), matrices);
    if (last <= fitting || matrices * tiles > kManyWaves * blocks) return {matrices, tiles, {fitting}, {fitting}};
    const int run = ceil_div(tiles, kRuns);
    return {matrices, tiles, {fitting}, {last, run, run}};
  }

  /// For block lists, of which a few are often far longer than all of a matrix's share of a processor. Only those few
  /// lead, since they read their matrix's operands long before the others do.
  static Schedule of_lists(int matrices, int tiles) {
    constexpr int kGroup = 16;
    constexpr int kTilesPerLeader = 32;
    const Group group{smaller(kGroup, matrices), ceil_div(tiles, kTilesPerLeader), tiles};
    return {matrices, tiles, group, group};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE int size() const { return matrices * tiles; }

  /// The matrices of the group that holds an item.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range group_of(int number) const {
    const int others = matrices - last.matrices;
    if (number >= others * tiles) return {others, matrices};
    const int first = number / (usual.matrices * tiles) * usual.matrices;
    return {first, smaller(first + usual.matrices, others)};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE Item item(int number) const {
    const Range members = group_of(number);
    const Group group = members.end > matrices - last.matrices ? last : usual;
    const int within = number - (members.begin * tiles);
    const int rank = within / members.size();
    const int first_tile = rank < group.lead ? 0 : rank - ((rank - group.lead) % group.run);
    const int width = smaller(rank < group.lead ? group.lead : group.run, tiles - first_tile);
    const int index = within - (first_tile * members.size());
    return {members.begin + (index / width), first_tile + (index % width)};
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
