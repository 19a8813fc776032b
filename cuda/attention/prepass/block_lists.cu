// This pre-pass turns a block layout into block lists, for forward and for backward.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kWarps = 4;

/// This finds the list that a warp takes, which may be of either direction.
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

__global__ void __launch_bounds__(kWarps* kWarpSize) list_blocks_kernel(const __grid_constant__ Layout layout) {
  const Assignment own(layout);
  if (own.batch >= layout.blocks.batch) return;
  BlockList& list = own.lists.at(own.batch, own.head, own.number);
  const int run = own.lists.run;
  const int positions = (own.by_key ? layout.blocks.rows : layout.blocks.columns) * layout.block_size;
  int count = 0;
  for (int base = 0; base < positions; base += kWarpSize * run) {
    const int streamed = base + (lane_index() * run);
    uint32_t seen_by = 0;
#pragma unroll
    for (int strip = 0; strip < kListSpan / kStrip; ++strip) {
      const int held = (own.number * kListSpan) + (strip * kStrip);
      const bool keeps = layout.keeps(own.batch, own.head, own.by_key ? streamed : held, own.by_key ? held : streamed);
      seen_by |= uint32_t{keeps} << strip;
    }
    const uint32_t found = __ballot_sync(kAllLanes, seen_by != 0);
    if (seen_by != 0) list.runs()[count + __popc(found & ((1U << lane_index()) - 1))] = Strip(streamed, seen_by);
    count += __popc(found);
  }
  if (lane_index() == 0) list.length = count * run;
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
