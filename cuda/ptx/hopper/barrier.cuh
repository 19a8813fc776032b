#pragma once

// How the warps of a block wait for each other and for copies.

#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

/// True in one lane of a converged warp, always the same.
HEDDLE_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

/// An mbarrier. A phase ends when all arrivals and all expected bytes have come.
class Barrier {
 public:
  HEDDLE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  HEDDLE_DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  HEDDLE_DEVICE void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Waits for the end of the phase with this parity.
  HEDDLE_DEVICE void wait(uint32_t parity) {
    while (!has_ended(parity)) {
    }
  }

  [[nodiscard]] HEDDLE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  HEDDLE_DEVICE bool has_ended(uint32_t parity) {
    uint32_t ended = 0;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return ended != 0;
  }

  uint64_t state_;
};

/// Guards `kStages` buffers that a producer fills and consumer warps read. Both sides count the items that have
/// passed; item n lives in buffer `stage(n)`.
template <int kStages>
class Ring {
 public:
  HEDDLE_DEVICE static uint32_t stage(uint32_t item) { return item % kStages; }

  HEDDLE_DEVICE void init(int consumer_warps, int producer_threads = 1) {
    for (int i = 0; i < kStages; ++i) {
      filled_[i].init(producer_threads);
      freed_[i].init(consumer_warps * kWarpSize);
    }
  }

  /// Producer: waits until the item's buffer is free, and returns its stage.
  HEDDLE_DEVICE uint32_t acquire(uint32_t item) {
    freed_[stage(item)].wait(parity(item) ^ 1U);
    return stage(item);
  }

  /// Producer: the barrier that announces the item.
  HEDDLE_DEVICE Barrier& filled(uint32_t item) { return filled_[stage(item)]; }

  /// Consumer: waits for the item, and returns its stage.
  HEDDLE_DEVICE uint32_t wait(uint32_t item) {
    filled_[stage(item)].wait(parity(item));
    return stage(item);
  }

  /// Consumer: this thread has finished with the item. Every lane arrives, since racecheck does not follow an order
  /// that passes through one elected lane.
  HEDDLE_DEVICE void release(uint32_t item) { freed_[stage(item)].arrive(); }

 private:
  HEDDLE_DEVICE static uint32_t parity(uint32_t item) { return (item / kStages) % 2; }

  Barrier filled_[kStages];
  Barrier freed_[kStages];
};

/// Named barriers, which `threads` threads meet at. Name 0 belongs to __syncthreads.
HEDDLE_DEVICE void sync_at(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// Has warpgroups start their products in turn, so that one's softmax meets another's products. All must take equally
/// many.
template <int kWarpgroups>
class Turns {
 public:
  HEDDLE_DEVICE explicit Turns(int warp) : warpgroup_(warp / kWarpgroupWarps) {
    if (warpgroup_ == kWarpgroups - 1) pass();
  }

  template <typename Start>
  HEDDLE_DEVICE void take(Start start) const {
    if constexpr (kWarpgroups > 1) sync_at(1 + warpgroup_, 2 * kWarpgroupSize);
    start();
    pass();
  }

 private:
  HEDDLE_DEVICE void pass() const {
    if constexpr (kWarpgroups > 1) {
      asm volatile("bar.arrive %0, %1;" ::"r"(1 + ((warpgroup_ + 1) % kWarpgroups)), "n"(2 * kWarpgroupSize)
                   : "memory");
    }
  }

  int warpgroup_;
};

/// Makes this thread's writes to shared memory visible to TMA and wgmma.
HEDDLE_DEVICE void fence_for_async_readers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Orders the global memory that this thread has seen before its next TMA copies.
HEDDLE_DEVICE void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Adds one to a counter in global memory, after all writes that this thread has made or waited for.
HEDDLE_DEVICE void add_to_count(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

/// Waits until so many threads of any block have done so.
HEDDLE_DEVICE void wait_for_count(const uint32_t* counter, uint32_t count) {
  while (true) {
    uint32_t seen = 0;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (__all_sync(kAllLanes, seen >= count)) return;
    __nanosleep(200);
  }
}

/// A kernel's blocks can start while the kernel before it ends, which saves microseconds between them. This waits for
/// that kernel's results, and lets the next one start.
HEDDLE_DEVICE void wait_for_earlier_kernels() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

/// A block of one warpgroup whose first warp is the producer, and `kConsumers` warpgroups that take its registers.
template <int kConsumers>
struct Roles {
  static_assert(kConsumers == 2 || kConsumers == 3);
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  // A warpgroup of each role shares 512 registers a thread.
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  /// Runs `produce()` on one warp and `consume(warp)` on each consumer warp.
  template <typename Produce, typename Consume>
  HEDDLE_DEVICE static void run(Produce produce, Consume consume) {
    run(produce, consume, [](int) {});
  }

  /// The same, and `help(0 to 2)` on the three spare warps beside the producer.
  template <typename Produce, typename Consume, typename Help>
  HEDDLE_DEVICE static void run(Produce produce, Consume consume, Help help) {
    // Orders the barriers' initialization before their use.
    fence_for_async_readers();
    __syncthreads();
    wait_for_earlier_kernels();
    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
      warp == kConsumerWarps ? produce() : help(warp - kConsumerWarps - 1);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
      consume(warp);
    }
  }
};

}  // namespace heddle::cuda::hopper
