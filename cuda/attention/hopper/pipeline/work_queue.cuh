#pragma once

// The producer warp of a persistent block hands work tiles to its consumers, which know nothing of how they were
// chosen.

#include <heddle/cuda/attention/common/walks.cuh>
#include <heddle/cuda/ptx/hopper/token_tile.cuh>

namespace heddle::cuda::attention {

using namespace hopper;  // NOLINT(google-build-using-namespace): these kernels are written in its terms

/// A sequence's tokens in one head. Loads read no others, so a NaN past its length changes no result.
HEDDLE_DEVICE HeadRows queries_of(const Sequence& sequence, int head) {
  return {sequence.batch, head, sequence.query_offset, sequence.query_length};
}
HEDDLE_DEVICE HeadRows keys_of(const Sequence& sequence, int key_head) {
  return {sequence.batch, key_head, sequence.key_offset, sequence.key_length};
}

/// `Item` is a WorkTile, or derives from one. With two slots, the next work tile's loads can start during this one's
/// epilogue. More slots claim work early that another block might have finished sooner.
template <typename Item = WorkTile, int kSlots = 2>
class WorkQueue {
 public:
  HEDDLE_DEVICE void init(int consumer_warps) { pipeline_.init(consumer_warps); }

  /// Describes work tile `number`, on the producer, which has few registers and so reads it back from the queue.
  HEDDLE_DEVICE Item& draft(uint32_t number, const Item& work) {
    pipeline_.acquire(number);
    Item& slot = work_tiles_[Slots::stage(number)];
    __syncwarp();
    if (elect_one()) {
      slot = work;
      slot.number = number;
    }
    __syncwarp();
    return slot;
  }

  HEDDLE_DEVICE void publish(uint32_t number, WorkTile::Kind kind) {
    if (!elect_one()) return;
    work_tiles_[Slots::stage(number)].kind = kind;
    pipeline_.full_barrier(number).arrive();
  }

  HEDDLE_DEVICE void stop(uint32_t number) {
    pipeline_.acquire(number);
    publish(number, WorkTile::Kind::kStop);
  }

  /// Calls `process(work)` for each work tile, on a consumer, until the producer stops.
  template <typename Process>
  HEDDLE_DEVICE void for_each(Process process) {
    for (uint32_t number = 0;; ++number) {
      const Item& work = work_tiles_[pipeline_.wait(number)];
      if (work.kind == WorkTile::Kind::kStop) return;
      process(work);
      number = work.number;
      pipeline_.release(number);
    }
  }

 private:
  using Slots = Pipeline<kSlots>;

  Item work_tiles_[kSlots];
  Slots pipeline_;
};

/// The producer copies where a gathered tile's strips lie, from `offset` in a work tile's block list.
template <int kCount>
HEDDLE_DEVICE void copy_strips(Strip (&strips)[kCount], const BlockLists& lists, const WorkTile& work, int head,
                               int offset) {
  const BlockList& list = lists.at(work.sequence.index, head, work.start / kListSpan);
  const Strip own = lists.strip(list, offset + (Lane().index % kCount * kStrip));
  // The lane that announces the step writes them all.
  const bool announces = elect_one();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Strip strip(__shfl_sync(kAllLanes, own.bits(), i));
    if (announces) strips[i] = strip;
  }
}

/// Calls `load(position, tile_row)` for each run of a gathered tile.
template <int kCount, typename Load>
HEDDLE_DEVICE void for_each_run(const Strip (&strips)[kCount], const BlockLists& lists, Load load) {
#pragma unroll 1
  for (int row = 0; row < kCount * kStrip; row += lists.run) load(strips[row / kStrip].position(), row);
}

/// Stores a warp's fragment to the rows from `query` and the columns from `column` of a tensor with a row per query.
template <typename V, int kColumns>
HEDDLE_DEVICE void store_query_rows(const Fragment<kColumns>& fragment, Staging& staging, const HeadsView& tensor,
                                    const Sequence& sequence, int head, int query, int column = 0) {
  store_tokens<typename V::Element, V::kChannelsFirst>(fragment, staging, tensor, sequence.batch, head,
                                                       sequence.query_offset + query, column,
                                                       sequence.query_length - query);
}

}  // namespace heddle::cuda::attention
