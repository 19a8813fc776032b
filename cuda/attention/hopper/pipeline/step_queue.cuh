#pragma once

// Finding a step takes several dependent reads of global memory. So one warp plans the steps ahead, and others only
// wait for a free buffer and start its copy.

#include <heddle/cuda/attention/hopper/pipeline/work_queue.cuh>

namespace heddle::cuda::attention {

/// A `Step` has `flags`, and covers `kStrips` strips. All sides know it by its number in the block's stream.
template <typename Step, int kStrips>
class StepQueue {
 public:
  using Strips = Strip[kStrips];

  HEDDLE_DEVICE void init(int loader_warps) { pipeline_.init(loader_warps); }

  /// Announces a step, on the planning warp.
  HEDDLE_DEVICE void push(uint32_t number, const Step& step) {
    const uint32_t slot = pipeline_.acquire(number);
    if (!elect_one()) return;
    steps_[slot] = step;
    pipeline_.full_barrier(number).arrive();
  }

  /// Returns where the planning warp puts the strips of a gathered step, before `push`.
  HEDDLE_DEVICE Strips& draft_strips(uint32_t number) { return strips_[pipeline_.acquire(number)]; }

  /// The loop of a loading warp. For each step of a work tile, `prepare(number)` returns a function `load(stage,
  /// arrived)`, which one lane calls as soon as `buffers` has room.
  template <int kStages, typename Prepare>
  HEDDLE_DEVICE void load_each(uint32_t& count, Pipeline<kStages>& buffers, Prepare prepare) {
    // Consumers still read a step after they release its buffer, but not after they release the next.
    constexpr uint32_t kLag = kStages + 1;
    static_assert(kLag < kSlots);
    for (bool is_last = false; !is_last; ++count) {
      is_last = (steps_[pipeline_.wait(count)].flags & kLast) != 0;
      const auto load = prepare(count);
      const uint32_t stage = buffers.acquire(count);
      if (elect_one()) load(stage, buffers.full_barrier(count));
      __syncwarp();
      if (count >= kLag) pipeline_.release(count - kLag);
    }
  }

  /// Loading warps may read a step, and so may consumers once its tiles have arrived.
  HEDDLE_DEVICE const Step& step(uint32_t number) const { return steps_[number % kSlots]; }
  HEDDLE_DEVICE const Strips& strips(uint32_t number) const { return strips_[number % kSlots]; }

 private:
  static constexpr int kSlots = 8;

  Step steps_[kSlots];
  Strips strips_[kSlots];
  Pipeline<kSlots> pipeline_;
};

}  // namespace heddle::cuda::attention
