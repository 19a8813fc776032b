#pragma once

// Which tiles a block visits, and in what order.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/attention/schedule.h>
#include <heddle/cuda/warp/fragment.cuh>

namespace heddle::cuda::attention {

/// Set on the first and the last step of a walk.
inline constexpr TileFlags kFirst = 16;
inline constexpr TileFlags kLast = 32;

/// What a mask does to a tile of scores.
template <int kQueries, int kKeys>
HEDDLE_DEVICE TileFlags mask_flags(const MaskSummary& mask, const Sequence& sequence, int head, int query, int key) {
  TileFlags flags = 0;
#pragma unroll
  for (int row = 0; row < kQueries; row += kMaskTile) {
#pragma unroll
    for (int column = 0; column < kKeys; column += kMaskTile) {
      flags |= mask.at(sequence.index, head, query + row, key + column).flags;
    }
  }
  return flags;
}

/// The flags of a tile of scores that the band touches.
template <int kQueries, int kKeys>
HEDDLE_DEVICE TileFlags classify_tile(const MaskSummary& mask, const Sequence& sequence, int head, int query, int key) {
  const TileFlags edge = sequence.sees_all({query, query + kQueries}, {key, key + kKeys}) ? 0 : kEdge;
  if (mask.tiles == nullptr) return edge | kVisible;
  return edge | mask_flags<kQueries, kKeys>(mask, sequence, head, query, key);
}

/// The flags of the tile that is gathered from `offset` in the list of the held positions from `start`.
template <int kHeld, int kStreamed, bool kHoldsKeys>
HEDDLE_DEVICE TileFlags classify_gathered(const ForwardParams& params, const Sequence& sequence, int head, int start,
                                          int offset) {
  const BlockLists& lists = kHoldsKeys ? params.layout.by_key : params.layout.by_query;
  const BlockList& list = lists.at(sequence.index, head, start / kListSpan);
  if (offset >= list.length) return 0;
  const Range held{start, start + kHeld};
  const Range hull{lists.strip(list, offset).position(),
                   lists.strip(list, offset + kStreamed - kStrip).position() + kStrip};
  const Range queries = kHoldsKeys ? hull : held;
  const Range keys = kHoldsKeys ? held : hull;
  if (!sequence.sees_any(queries, keys)) return 0;
  TileFlags flags = sequence.sees_all(queries, keys) ? 0 : kEdge;
  const MaskSummary& mask = params.scores.mask;
  if (mask.tiles == nullptr) return flags | kVisible;
#pragma unroll 1
  for (int run = 0; run < kStreamed; run += lists.run) {
    const int position = lists.strip(list, offset + run).position();
    flags |= kHoldsKeys ? mask_flags<kStrip, kHeld>(mask, sequence, head, position, start)
                        : mask_flags<kHeld, kStrip>(mask, sequence, head, start, position);
  }
  return flags;
}

/// Has one warp call `visit(index, flags)` for each candidate whose `classify(index)` is visible, in order. Lanes
/// classify 32 candidates at once, so hidden tiles cost next to nothing. Returns
/// whether there was any.
template <typename Classify, typename Visit>
HEDDLE_DEVICE bool walk_tiles(Range candidates, Classify classify, Visit visit) {
  // A step is held back until the next is found, to learn whether it is the last.
  int held_index = 0;
  TileFlags held_flags = 0;
  int base = candidates.begin - kWarpSize;
  uint32_t pending = 0;
  TileFlags lane_flags = 0;
  while (true) {
    while (pending == 0 && base + kWarpSize < candidates.end) {
      base += kWarpSize;
      const int candidate = base + Lane().index;
      lane_flags = candidate < candidates.end ? classify(candidate) : 0;
      pending = __ballot_sync(kAllLanes, (lane_flags & kVisible) != 0);
    }
    if (held_flags != 0) visit(held_index, pending == 0 ? held_flags | kLast : held_flags);
    if (pending == 0) return held_flags != 0;
    const int lane = __ffs(static_cast<int>(pending)) - 1;
    pending &= pending - 1;
    held_index = base + lane;
    held_flags = __shfl_sync(kAllLanes, lane_flags, lane) | (held_flags == 0 ? kFirst : 0);
  }
}

/// Has one warp of each persistent block call `visit(item)` on items of the schedule until none is left. `counter`
/// starts at 0.
template <typename Visit>
HEDDLE_DEVICE void claim_items(const Schedule& schedule, int* counter, Visit visit) {
  for (int number = block_index(); number < schedule.size();) {
    visit(schedule.item(number));
    const int claimed = Lane().index == 0 ? atomicAdd(counter, 1) : 0;
    number = static_cast<int>(gridDim.x) + __shfl_sync(kAllLanes, claimed, 0);
  }
}

}  // namespace heddle::cuda::attention
