#pragma once

// The warps of a block wait for each other and for TMA copies through mbarriers, pipelines and named barriers. Warp
// specialization and ping-pong scheduling follow FlashAttention-3 (Shah et al., 2024).

#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

/// Returns true in one lane of a converged warp, and always in the same one.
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

/// A pipeline guards a ring of `kStages` buffers that a producer fills and consumer warps read. Both sides count the
/// items that have passed, and item n lives in buffer `stage(n)`.
template <int kStages>
class Pipeline {
 public:
  HEDDLE_DEVICE static uint32_t stage(uint32_t item) { return item % kStages; }

  HEDDLE_DEVICE void init(int consumer_warps, int producer_threads = 1) {
    for (int i = 0; i < kStages; ++i) {
      full_[i].init(producer_threads);
      empty_[i].init(consumer_warps * kWarpSize);
    }
  }

  /// The producer waits here until the item's buffer is empty, and gets its stage.
  HEDDLE_DEVICE uint32_t acquire(uint32_t item) {
    empty_[stage(item)].wait(parity(item) ^ 1U);
    return stage(item);
  }

  /// Returns the barrier on which the producer announces the item.
  HEDDLE_DEVICE Barrier& full_barrier(uint32_t item) { return full_[stage(item)]; }

  /// A consumer waits here for the item, and gets its stage.
  HEDDLE_DEVICE uint32_t wait(uint32_t item) {
    full_[stage(item)].wait(parity(item));
    return stage(item);
  }

  /// A consumer thread calls this when it has finished with the item. Every lane arrives, since racecheck does not
  /// follow an order that passes through one elected lane.
  HEDDLE_DEVICE void release(uint32_t item) { empty_[stage(item)].arrive(); }

 private:
  HEDDLE_DEVICE static uint32_t parity(uint32_t item) { return (item / kStages) % 2; }

  Barrier full_[kStages];
  Barrier empty_[kStages];
};

/// Waits until `threads` threads have reached the named barrier. Name 0 belongs to __syncthreads.
HEDDLE_DEVICE void named_barrier_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

/// In ping-pong scheduling, warpgroups start their GEMMs in turn, so that one's softmax overlaps another's GEMMs. All
/// warpgroups must take the same number of turns.
template <int kWarpgroups>
class PingPong {
 public:
  HEDDLE_DEVICE explicit PingPong(int warp) : warpgroup_(warp / kWarpgroupWarps) {
    if (warpgroup_ == kWarpgroups - 1) pass();
  }

  template <typename Start>
  HEDDLE_DEVICE void take_turn(Start start) const {
    if constexpr (kWarpgroups > 1) named_barrier_sync(1 + warpgroup_, 2 * kWarpgroupSize);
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

/// Makes this thread's writes to shared memory visible to the async proxy, through which TMA and wgmma read.
HEDDLE_DEVICE void fence_shared_for_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Orders the global memory that this thread has seen before its next TMA copies.
HEDDLE_DEVICE void fence_global_for_async_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Adds one to a counter in global memory, after all writes that this thread has made or waited for.
HEDDLE_DEVICE void add_to_count(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

/// Waits until `count` threads, of any blocks, have added to the counter.
HEDDLE_DEVICE void wait_for_count(const uint32_t* counter, uint32_t count) {
  while (true) {
    uint32_t seen = 0;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    if (__all_sync(kAllLanes, seen >= count)) return;
    __nanosleep(200);
  }
}

/// A warp-specialized block has `kConsumers` consumer warpgroups, and one more warpgroup that gives them most of its
/// registers. That warpgroup's first warp is the producer, and its other three are the spare warps.
template <int kConsumers>
struct WarpRoles {
  static_assert(kConsumers == 2 || kConsumers == 3);
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  // An SM has 512 registers for each thread of one warpgroup, so the counts of all warpgroups add up to at most that.
  static constexpr int kProducerRegisters = kConsumers == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kConsumers == 2 ? 232 : 160;

  /// Runs `produce()` on one warp and `consume(warp)` on each consumer warp.
  template <typename Produce, typename Consume>
  HEDDLE_DEVICE static void run(Produce produce, Consume consume) {
    run(produce, consume, [](int) {});
  }

  /// Runs `produce()` and `consume(warp)`, and also `help(n)` on spare warp n, from 0 to 2.
  template <typename Produce, typename Consume, typename Help>
  HEDDLE_DEVICE static void run(Produce produce, Consume consume, Help help) {
    // The fence and the sync order the barriers' initialization before their use.
    fence_shared_for_async_proxy();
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
