#pragma once

// Tile walks decide which tiles a block visits, and in what order.

#include <heddle/cuda/attention/common/schedule.h>
#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/attention/expressions/generated.cuh>
#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda::attention {

/// Flags that mark the first and the last step of a walk.
inline constexpr TileFlags kFirst = 16;
inline constexpr TileFlags kLast = 32;
/// In backward, flags that say that other key tiles add to a step's dQ before it, and after it.
inline constexpr TileFlags kResumes = 128;
inline constexpr TileFlags kCarries = 256;

/// Returns the flag of a gathered step that half 0, or half 1, of a block list's held positions sees.
HEDDLE_DEVICE TileFlags seen_by_half(int half) { return 512U << half; }
/// Returns the flag of a gathered step whose successor in the walk has `seen_by_half(half)`.
HEDDLE_DEVICE TileFlags next_is_seen_by_half(int half) { return 2048U << half; }

/// Joins `flags_at(query, key)` over the summary's tiles that a tile of scores covers.
template <int kQueries, int kKeys, typename FlagsAt>
HEDDLE_DEVICE TileFlags joined_flags(int query, int key, FlagsAt flags_at) {
  TileFlags flags = 0;
#pragma unroll
  for (int row = 0; row < kQueries; row += kMaskTile) {
#pragma unroll
    for (int column = 0; column < kKeys; column += kMaskTile) flags |= flags_at(query + row, key + column);
  }
  return flags;
}

/// Returns what the mask does to a tile of scores.
template <int kQueries, int kKeys>
HEDDLE_DEVICE TileFlags mask_flags(const MaskSummary& mask, const Sequence& sequence, int head, int query, int key) {
  return joined_flags<kQueries, kKeys>(
      query, key, [&](int row, int column) { return mask.at(sequence.index, head, row, column).flags; });
}

/// Returns the flags of a tile of scores that the band touches.
template <int kQueries, int kKeys>
HEDDLE_DEVICE TileFlags classify_tile(const MaskSummary& mask, const Sequence& sequence, int head, int query, int key) {
  const TileFlags boundary = sequence.sees_all({query, query + kQueries}, {key, key + kKeys}) ? 0 : kBoundary;
  if (mask.tiles == nullptr) return boundary | kVisible;
  return boundary | mask_flags<kQueries, kKeys>(mask, sequence, head, query, key);
}

/// Returns the flags of a tile of scores, for the kernels that take expressions.
template <int kQueries, int kKeys>
HEDDLE_DEVICE TileFlags classify_tile(const ScoreRules& rules, const Sequence& sequence, int head, int query, int key) {
  TileFlags flags = classify_tile<kQueries, kKeys>(rules.mask, sequence, head, query, key);
  // Past the last query, a `score` may be NaN.
  if (Generated::kHasScore && query + kQueries > sequence.query_length) flags |= kBoundary;
  if constexpr (Generated::kHasKeep) {
    const TileFlags kept = joined_flags<kQueries, kKeys>(
        query, key, [&](int row, int column) { return rules.expressions.keep.at(sequence, head, row, column); });
    flags = (flags & (kept | ~kVisible)) | (kept & kUnkept);
  }
  return flags;
}

/// A TileWalk finds the candidates whose `classify(index)` is visible, in order. A warp's lanes classify 32 at once, so
/// hidden tiles cost next to nothing.
class TileWalk {
 public:
  struct Step {
    int index;
    TileFlags flags;
  };

  HEDDLE_DEVICE explicit TileWalk(Range candidates) : base_(candidates.begin - kWarpSize), end_(candidates.end) {}

  template <typename Classify>
  HEDDLE_DEVICE bool has_next(Classify classify) {
    while (pending_ == 0 && base_ + kWarpSize < end_) {
      base_ += kWarpSize;
      const int candidate = base_ + Lane().index;
      lane_flags_ = candidate < end_ ? classify(candidate) : 0;
      pending_ = __ballot_sync(kAllLanes, (lane_flags_ & kVisible) != 0);
    }
    return pending_ != 0;
  }

  /// Returns the next step, after `has_next` has said true.
  [[nodiscard]] HEDDLE_DEVICE Step peek() const {
    const int lane = __ffs(static_cast<int>(pending_)) - 1;
    return {base_ + lane, __shfl_sync(kAllLanes, lane_flags_, lane)};
  }

  /// Returns what `peek` does, and moves on.
  HEDDLE_DEVICE Step take() {
    const Step next = peek();
    pending_ &= pending_ - 1;
    return next;
  }

 private:
  int base_;
  int end_;
  uint32_t pending_ = 0;
  TileFlags lane_flags_ = 0;
};

/// Has one warp call `visit(index, flags)` on each step of such a walk. Returns whether there was any. With
/// `kLooksAhead`, the flags include `next_is_seen_by_half`.
template <bool kLooksAhead = false, typename Classify, typename Visit>
HEDDLE_DEVICE bool walk_tiles(Range candidates, Classify classify, Visit visit) {
  // A step is held back until the next is found, to learn whether it is the last.
  TileWalk walk(candidates);
  TileWalk::Step held{};
  while (true) {
    const bool more = walk.has_next(classify);
    if (kLooksAhead && more && held.flags != 0) {
      held.flags |= walk.peek().flags / seen_by_half(0) * next_is_seen_by_half(0);
    }
    if (held.flags != 0) visit(held.index, more ? held.flags : held.flags | kLast);
    if (!more) return held.flags != 0;
    const TileWalk::Step next = walk.take();
    held = {next.index, next.flags | (held.flags == 0 ? kFirst : 0)};
  }
}

/// Takes the next number from a counter, for a whole warp. The `claims`-th call leaves it at 0 again.
HEDDLE_DEVICE int claim(uint32_t* counter, uint32_t claims = ~0U) {
  const uint32_t claimed = Lane().index == 0 ? atomicInc(counter, claims - 1) : 0;
  return static_cast<int>(__shfl_sync(kAllLanes, claimed, 0));
}

/// A block's position among packed sequences. It lies in shared memory, since producers have no registers to spare, and
/// starts as zeros.
struct SequenceCursor {
  int sequence;
  int first_item;
};

/// A schedule has room for the longest sequence's tiles in every head. With packed sequences most of those would be
/// empty, so here each sequence has only its own `count_tiles(sequence)`. Otherwise these are the schedule's items.
template <typename CountTiles>
struct SequenceItems {
  const Schedule& schedule;
  const Geometry& geometry;
  int heads;
  SequenceCursor& cursor;
  CountTiles count_tiles;

  [[nodiscard]] HEDDLE_DEVICE int size() const { return schedule.size(); }

  /// Finds item `number`, and returns whether there is one. A whole warp calls it, with rising numbers.
  HEDDLE_DEVICE bool find(int number, Schedule::Item& item) const {
    if (!geometry.is_packed()) return schedule.find(number, item);
    SequenceCursor at = cursor;
    const int tiles = advance(at, number);
    if (tiles == 0) return false;
    __syncwarp();
    if (Lane().index == 0) cursor = at;
    __syncwarp();
    // As in the schedule, a group of heads that fits the L2 cache takes its longest tiles first.
    const int group = schedule.usual.batch_heads;
    const int first_head = (number - at.first_item) / (group * tiles) * group;
    const int members = smaller(group, heads - first_head);
    const int within = number - at.first_item - (first_head * tiles);
    item = {(at.sequence * heads) + first_head + (within % members), within / members};
    return true;
  }

  /// Moves on to the sequence that has the item, looking at 32 at once, and returns its tiles. Past the last it is 0.
  HEDDLE_DEVICE int advance(SequenceCursor& at, int number) const {
    for (; at.sequence < geometry.sequences; at.sequence += kWarpSize) {
      const int candidate = at.sequence + Lane().index;
      const int tiles = candidate < geometry.sequences ? count_tiles(geometry.sequence(candidate)) : 0;
      const int end = at.first_item + (heads * running_sum_over_lanes(tiles));
      const int passed = __popc(__ballot_sync(kAllLanes, end <= number));
      if (passed > 0) at.first_item = __shfl_sync(kAllLanes, end, passed - 1);
      if (passed == kWarpSize) continue;
      at.sequence += passed;
      return __shfl_sync(kAllLanes, tiles, passed);
    }
    return 0;
  }
};

/// The dynamic persistent tile scheduler. One warp of each block calls `visit(item)` on the items of a Schedule or of
/// SequenceItems until none is left. `counter` starts at 0. Unless sequences are packed, the last claim leaves it so
/// for the next kernel. With a block for each item, the counter is not used.
template <typename Items, typename Visit>
HEDDLE_DEVICE void claim_items(const Items& items, uint32_t* counter, Visit visit) {
  for (int number = block_index();;) {
    Schedule::Item item{};
    if (!items.find(number, item)) return;
    visit(item);
    if (items.size() == gridDim.x) return;
    number = static_cast<int>(gridDim.x) + claim(counter, items.size());
  }
}

}  // namespace heddle::cuda::attention
