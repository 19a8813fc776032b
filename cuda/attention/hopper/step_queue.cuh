#pragma once

// Finding a step takes several dependent reads of global memory. So one warp plans the steps ahead, and others only
// wait for a free buffer and start its copy.

#include <heddle/cuda/attention/hopper/work.cuh>

namespace heddle::cuda::attention {

/// A `Step` has `flags`, and covers `kStrips` strips. All sides know it by its number in the block's stream.
template <typename Step, int kStrips>
class StepQueue {
 public:
  using Strips = Strip[kStrips];

  HEDDLE_DEVICE void init(int loader_warps) { ring_.init(loader_warps); }

  /// Planner.
  HEDDLE_DEVICE void push(uint32_t number, const Step& step) {
    const uint32_t slot = ring_.acquire(number);
    if (!elect_one()) return;
    steps_[slot] = step;
    ring_.filled(number).arrive();
  }

  /// Planner, before `push`: where to put the strips of a gathered step.
  HEDDLE_DEVICE Strips& draft_strips(uint32_t number) { return strips_[ring_.acquire(number)]; }

  /// Loader: has one lane call `load(number, stage, arrived)` for each step of a work, as `buffers` has room for it.
  template <int kStages, typename Load>
  HEDDLE_DEVICE void load_each(uint32_t& count, Ring<kStages>& buffers, Load load) {
    // Consumers still read a step after they release its buffer, but not after they release the next.
    constexpr uint32_t kLag = kStages + 1;
    static_assert(kLag < kSlots);
    for (bool is_last = false; !is_last; ++count) {
      is_last = (steps_[ring_.wait(count)].flags & kLast) != 0;
      const uint32_t stage = buffers.acquire(count);
      if (elect_one()) load(count, stage, buffers.filled(count));
      __syncwarp();
      if (count >= kLag) ring_.release(count - kLag);
    }
  }

  /// For loaders, and for consumers once its tiles have arrived.
  HEDDLE_DEVICE const Step& step(uint32_t number) const { return steps_[number % kSlots]; }
  HEDDLE_DEVICE const Strips& strips(uint32_t number) const { return strips_[number % kSlots]; }

 private:
  static constexpr int kSlots = 8;

  Step steps_[kSlots];
  Strips strips_[kSlots];
  Ring<kSlots> ring_;
};

}  // namespace heddle::cuda::attention
