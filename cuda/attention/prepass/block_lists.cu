// The prepass that turns a block layout into block lists, for forward and for backward.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kWarps = 4;

/// The list that a warp takes, which may be of either direction.
struct Assignment {
  bool by_key;
  BlockLists lists;
  int batch;
  int head;
  int number;

  HEDDLE_DEVICE explicit Assignment(const Layout& layout) {
    const int64_t warp = (int64_t{block_index()} * kWarps) + warp_index();
    const int per_head = layout.by_query.count + layout.by_key.count;
    const auto batch_head = static_cast<int>(warp / per_head);
    batch = batch_head / layout.blocks.heads;
    head = batch_head % layout.blocks.heads;
    number = static_cast<int>(warp % per_head);
    by_key = number >= layout.by_query.count;
    lists = by_key ? layout.by_key : layout.by_query;
    if (by_key) number -= layout.by_query.count;
  }
};

/// Calls `visit(first_strip)` with a run in each lane, in ascending order. Nothing sees the runs past the layout's end.
template <typename Visit>
HEDDLE_DEVICE void for_each_run(const Layout& layout, const Assignment& own, Visit visit) {
  const int run = own.lists.run;
  const int positions = (own.by_key ? layout.blocks.rows : layout.blocks.columns) * layout.block_size;
  const uint32_t strips_of_a_run = (1U << (run / kStrip)) - 1;
  for (int base = 0; base < positions; base += kWarpSize * run) {
    const int streamed = base + (lane_index() * run);
    uint32_t seen_by = 0;
#pragma unroll 2
    for (int offset = 0; offset < kListSpan; offset += run) {
      const int held = (own.number * kListSpan) + offset;
      const bool keeps = layout.keeps(own.batch, own.head, own.by_key ? streamed : held, own.by_key ? held : streamed);
      seen_by |= (keeps ? strips_of_a_run : 0) << (offset / kStrip);
    }
    visit(Strip(streamed, seen_by));
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize) list_blocks_kernel(const __grid_constant__ Layout layout) {
  const Assignment own(layout);
  if (own.batch >= layout.blocks.batch) return;
  BlockList& list = own.lists.at(own.batch, own.head, own.number);

  // Counts the runs by their `halves_in`, and returns how many of the lane's kind came before its own.
  int counts[3] = {};
  const auto count = [&](Strip strip) {
    int before = 0;
#pragma unroll
    for (uint32_t halves = 1; halves <= 3; ++halves) {
      const bool is_own = halves_in(strip.seen_by()) == halves;
      const uint32_t found = __ballot_sync(kAllLanes, is_own);
      if (is_own) before = counts[halves - 1] + __popc(found & ((1U << lane_index()) - 1));
      counts[halves - 1] += __popc(found);
    }
    return before;
  };
  for_each_run(layout, own, count);
  const RunOrder order{counts[0], counts[1], counts[2], kListSpan / own.lists.run};
  if (lane_index() == 0) list.length = (counts[0] + counts[1] + counts[2]) * own.lists.run;

  counts[0] = counts[1] = counts[2] = 0;
  for_each_run(layout, own, [&](Strip strip) {
    const int before = count(strip);
    if (strip.seen_by() != 0) list.runs()[order.place(halves_in(strip.seen_by()), before)] = strip;
  });
}

/// A list's rank is the number of those that come before it.
__global__ void __launch_bounds__(kWarps* kWarpSize) rank_block_lists_kernel(const __grid_constant__ Layout layout) {
  const Assignment own(layout);
  if (own.batch >= layout.blocks.batch) return;
  const int length = own.lists.at(own.batch, own.head, own.number).length;
  int before = 0;
  for (int number = lane_index(); number < own.lists.count; number += kWarpSize) {
    const int other = own.lists.at(own.batch, own.head, number).length;
    if (other > length || (other == length && number < own.number)) ++before;
  }
  const int rank = __reduce_add_sync(kAllLanes, before);
  if (lane_index() == 0) own.lists.at(own.batch, own.head, rank).ranked = own.number;
}

}  // namespace

void list_blocks(const Layout& layout, cudaStream_t stream) {
  const int64_t lists =
      int64_t{layout.blocks.batch} * layout.blocks.heads * (layout.by_query.count + layout.by_key.count);
  const Grid grid{.blocks = ceil_div<int64_t>(lists, kWarps), .threads = kWarps * kWarpSize};
  launch("attention's block list kernel", list_blocks_kernel, grid, stream, layout);
  launch("attention's block list kernel", rank_block_lists_kernel, grid, stream, layout);
}

}  // namespace heddle::cuda::attention
