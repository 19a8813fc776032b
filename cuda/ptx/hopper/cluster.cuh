#pragma once

#include <heddle/cuda/ptx/hopper/barrier.cuh>

namespace heddle::cuda::hopper {

/// Passes a value from each block of a cluster to all of them, once in a kernel. Unlike the cluster's own barrier, it
/// needs no fence over global memory.
class ClusterExchange {
 public:
  /// All threads must call this at the kernel's start.
  HEDDLE_DEVICE static void open() {
    if (thread_index() == 0) {
      arrived().init(1);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  /// Fills `by_block`, in shared memory, with the `value` of each of the `blocks`. All threads must call it.
  template <typename Value>
  HEDDLE_DEVICE static void gather(const Value& value, Value* by_block, int blocks) {
    asm volatile("barrier.cluster.wait;" ::: "memory");  // Every block has called `open`.
    if (thread_index() == 0) arrived().arrive_expecting(blocks * sizeof(Value));
    if (thread_index() < blocks) {
      uint32_t words[sizeof(Value) / sizeof(uint32_t)];
      memcpy(words, &value, sizeof(words));
      uint32_t target = in_block(thread_index(), &by_block[block_index() % blocks]);
      for (const uint32_t word : words) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(target),
                     "r"(word), "r"(in_block(thread_index(), &arrived()))
                     : "memory");
        target += sizeof(word);
      }
    }
    // No block ends before all have written to it.
    arrived().wait(0);
  }

 private:
  HEDDLE_DEVICE static Barrier& arrived() {
    __shared__ Barrier barrier;
    return barrier;
  }

  HEDDLE_DEVICE static uint32_t in_block(int block, const void* own) {
    uint32_t address = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
    return address;
  }
};

}  // namespace heddle::cuda::hopper
