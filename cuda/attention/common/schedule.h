#pragma once

// The tile scheduler decides the order in which persistent blocks take work tiles, and how backward splits them. As in
// FlashAttention-4 (Zadouri et al., 2026), the longest work tiles start first, within groups of heads that fit the L2
// cache.

#include <heddle/cuda/attention/common/geometry.h>

#include <algorithm>
#include <cstdint>

namespace heddle::cuda::attention {

/// A Schedule numbers the work tiles of all heads, which go in groups. A `batch_head` is one (sequence, head) pair.
struct Schedule {
  /// The first `lead` tiles of each head in a group come first, so that the longest can start first. Then each head has
  /// a `run` of tiles, in turn.
  struct Group {
    int batch_heads = 1;
    int lead = 1;
    int run = 1;
  };

  struct Item {
    int batch_head;
    int tile;
  };

  int batch_heads = 0;
  int tiles = 0;  ///< the work tiles of each head
  Group usual{};
  Group last{.batch_heads = 0};  ///< The group before it takes what is left, and may be small.

  /// Orders tiles that get shorter and shorter, for `blocks` blocks at once. A head's tiles read `streamed_bytes`.
  static Schedule of_uneven(int batch_heads, int tiles, int64_t streamed_bytes, int blocks) {
    constexpr int64_t kCacheBudget = 16 << 20;  // Data is held in both halves of a 50 MB L2 cache.
    const auto fitting =
        static_cast<int>(std::clamp<int64_t>(kCacheBudget / std::max<int64_t>(streamed_bytes, 1), 1, batch_heads));
    // The last group must keep all blocks busy for as long as its longest tiles take, which is twice the average. If it
    // then exceeds the cache, a run's tiles still share what they read. After many waves, that gains nothing.
    constexpr int kManyWaves = 12;
    constexpr int kRuns = 8;
    const int last = smaller(ceil_div(2 * blocks, tiles), batch_heads);
    if (last <= fitting || batch_heads * tiles > kManyWaves * blocks) return {batch_heads, tiles, {fitting}, {fitting}};
    // With two waves, the order of the tiles decides the end, and runs would blur it.
    const int run = batch_heads * tiles <= 2 * blocks ? 1 : ceil_div(tiles, kRuns);
    return {batch_heads, tiles, {fitting}, {last, run, run}};
  }

  /// Orders block lists, of which a few often take far longer than a head's whole share of an SM. Only those few lead,
  /// since they read their head's operands long before the others do.
  static Schedule of_lists(int batch_heads, int tiles) {
    constexpr int kGroup = 16;
    constexpr int kTilesPerLeader = 32;
    const Group group{smaller(kGroup, batch_heads), ceil_div(tiles, kTilesPerLeader), tiles};
    return {batch_heads, tiles, group, group};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE int size() const { return batch_heads * tiles; }

  /// Returns the heads of the group that holds an item.
  [[nodiscard]] HEDDLE_HOST_DEVICE Range group_of(int number) const {
    const int others = batch_heads - last.batch_heads;
    if (number >= others * tiles) return {others, batch_heads};
    const int first = number / (usual.batch_heads * tiles) * usual.batch_heads;
    return {first, smaller(first + usual.batch_heads, others)};
  }

  [[nodiscard]] HEDDLE_HOST_DEVICE Item item(int number) const {
    const Range members = group_of(number);
    const Group group = members.end > batch_heads - last.batch_heads ? last : usual;
    const int within = number - (members.begin * tiles);
    const int rank = within / members.size();
    const int first_tile = rank < group.lead ? 0 : rank - ((rank - group.lead) % group.run);
    const int width = smaller(rank < group.lead ? group.lead : group.run, tiles - first_tile);
    const int index = within - (first_tile * members.size());
    return {members.begin + (index / width), first_tile + (index % width)};
  }

  /// Finds item `number`, and returns whether there is one.
  HEDDLE_HOST_DEVICE bool find(int number, Item& found) const {
    if (number < size()) found = item(number);
    return number < size();
  }
};

/// Returns how many parts to cut the steps of each of `items` work tiles into, so that few of them still fill the
/// GPU. The longest has `query_tiles` for each of `group` heads. When they are `uneven`, the others fall evenly to
/// none.
inline int choose_splits(int64_t items, int query_tiles, int group, bool uneven, int sms) {
  constexpr int kStepsPerPart = 3;  // what loading keys and storing their gradients costs, in steps
  constexpr int64_t kMaxWaves = 4;  // Bounds the memory of the parts' accumulators.
  const auto cost = [&](int splits) {
    const int64_t longest = ceil_div<int64_t>(int64_t{group} * query_tiles, splits) + kStepsPerPart;
    // The longest start first and the shortest fill the gaps, so uneven work takes its average or its longest.
    const int64_t steps = uneven ? std::max(longest, items * splits * (longest + kStepsPerPart) / (int64_t{2} * sms))
                                 : ceil_div<int64_t>(items * splits, sms) * longest;
    return steps + (splits > 1 ? kStepsPerPart : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= query_tiles && items * splits <= kMaxWaves * sms; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

/// Returns whether each of `items` causal key tiles should become a work tile for each of its `group` query heads. Few
/// long work tiles end unevenly, and stream more heads at once than the L2 cache holds. But the heads' dK and dV must
/// then be added in float32, which only many queries make up for.
inline bool pays_to_split_heads(int64_t items, int queries, int group, int sms) {
  constexpr int kLeastGroup = 4;
  constexpr int64_t kLeastQueries = 12288;  // of all the group's heads
  constexpr int64_t kManyWaves = 6;
  return group >= kLeastGroup && int64_t{group} * queries >= kLeastQueries && items < kManyWaves * sms &&
         items * group >= int64_t{2} * sms;
}

}  // namespace heddle::cuda::attention
