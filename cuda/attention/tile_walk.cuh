#pragma once

// Which tiles a block visits, and in what order.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/attention/schedule.h>
#include <heddle/cuda/warp/math.cuh>

namespace heddle::cuda::attention {

/// Set on the first and the last step of a walk.
inline constexpr TileFlags kFirst = 16;
inline constexpr TileFlags kLast = 32;

/// The flags of a tile of scores that the band touches.
template <int kQueries, int kKeys>
HEDDLE_DEVICE TileFlags classify_tile(const MaskSummary& mask, const Sequence& sequence, int head, int query, int key) {
  const TileFlags edge = sequence.sees_all({query, query + kQueries}, {key, key + kKeys}) ? 0 : kEdge;
  if (mask.tiles == nullptr) return edge | kVisible;
  TileFlags flags = edge;
#pragma unroll
  for (int row = 0; row < kQueries; row += kMaskTile) {
#pragma unroll
    for (int column = 0; column < kKeys; column += kMaskTile) {
      flags |= mask.at(sequence.index, head, query + row, key + column).flags;
    }
  }
  return flags;
}

/// Has one warp call `visit(index, flags)` for each candidate whose `classify(index)` is visible, in order. Lanes
/// classify 32 candidates at once, so hidden tiles cost next to nothing and no list of tiles is ever stored. Returns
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
      lane_flags = base + lane_index() < candidates.end ? classify(base + lane_index()) : 0;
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
    const int claimed = lane_index() == 0 ? atomicAdd(counter, 1) : 0;
    number = static_cast<int>(gridDim.x) + __shfl_sync(kAllLanes, claimed, 0);
  }
}

}  // namespace heddle::cuda::attention
