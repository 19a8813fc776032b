#pragma once

// The backward preprocess is bound by memory, which the main backward kernel leaves mostly idle. So a kernel of its own
// preprocesses only the first heads. The main kernel's spare warps do the rest, ahead of the work tiles that need them.
//
// A producer waits only for rows that a running warp has claimed, or that its own block's warps will claim. So there is
// no deadlock, however few blocks run at once.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/attention/common/preprocess.cuh>
#include <heddle/cuda/attention/hopper/pipeline/work_queue.cuh>

namespace heddle::cuda::attention {

class OverlappedPreprocess {
 public:
  OverlappedPreprocess(const BackwardParams& params, const Schedule& schedule)
      : batch_heads_(params.geometry.batch_heads()), blocks_(RowBlock::per_head(params.geometry.max_queries)) {
    // The spare warps need a head start of two waves of work tiles. Rows so short that a block owns their dQ leave time
    // for only half of the heads.
    const bool is_short = params.plan.query_gradient == QueryGradient::kOwned;
    const int64_t groups = schedule.group_of(((is_short ? 1 : 2) * sm_count()) - 1).end;
    first_ = larger(static_cast<int>(ceil_div<int64_t>(groups * batch_heads_, schedule.batch_heads)),
                    is_short ? batch_heads_ / 2 : 0);
    // Where channels come first, the preprocess needs more registers than a spare warp has.
    if (params.channels_first || is_done(params)) first_ = batch_heads_;
  }

  /// Each head has a counter of its finished RowBlocks, and one more counts the RowBlocks that have been claimed.
  static int counters(int batch_heads) { return batch_heads + 1; }

  void launch_first_heads(const BackwardParams& params, cudaStream_t stream) const {
    if (!is_done(params)) backward_preprocess(params, first_, counters(batch_heads_), stream);
  }

  /// Preprocesses the later heads, on the spare warps. Each warp has one of `words`, in shared memory.
  template <typename V>
  HEDDLE_DEVICE void run_on_spare_warp(const BackwardParams& params, int* words) const {
    const auto own_word = [&]() -> int& { return words[thread_index() / kWarpSize % kWarpgroupWarps]; };
    if (first_ >= batch_heads_) return;
    while (!V::kChannelsFirst) {
      const int number = claim(progress_counters(params) + batch_heads_);
      const int batch_head = first_ + (number / blocks_);
      if (batch_head >= batch_heads_) return;
      const RowBlock block = RowBlock::of_head(params, batch_head, number % blocks_);
      if (block.is_empty()) continue;
      // In shared memory, the head's index costs no register.
      if (elect_one()) own_word() = batch_head;
      preprocess_strips<typename V::Element, false, /*kLanes=*/4>(params, block, 0, RowBlock::kStrips, V::kHeadDim);
      __syncwarp();
      if (elect_one()) add_to_count(progress_counters(params) + own_word());
    }
  }

  /// Waits until a work tile's query heads are preprocessed, which the producer does before it plans their steps.
  HEDDLE_DEVICE void wait(const BackwardParams& params, const WorkTile& work) const {
#pragma unroll 1
    for (int head = work.heads.begin; head < work.heads.end; head += kWarpSize) {
      const int own = params.number_of({work.sequence.index, smaller(head + Lane().index, work.heads.end - 1)});
      if (__all_sync(kAllLanes, own < first_)) continue;
      wait_for_count(progress_counters(params) + own,
                     own < first_ ? 0 : RowBlock::per_head(work.sequence.query_length));
    }
  }

 private:
  /// Where the dQ kernel runs, it preprocesses all heads.
  static bool is_done(const BackwardParams& params) { return params.plan.query_gradient == QueryGradient::kSeparate; }

  int batch_heads_;
  int blocks_;  ///< the most RowBlocks that a head has
  int first_;   ///< the heads that `launch_first_heads` takes
};

}  // namespace heddle::cuda::attention
