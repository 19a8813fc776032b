#pragma once

#include <c10/core/Allocator.h>

#include <memory>

namespace heddle::training {

/// Takes the place of LibTorch's CPU allocator while it lives, and counts what the thread of a dry run allocates. That
/// memory reads as zeros, and a large block has no pages until it is written.
class CountingAllocator {
 public:
  struct Count {
    int64_t bytes = 0;
    int64_t peak = 0;
  };

  /// Throws c10::Error if another one lives.
  explicit CountingAllocator(int64_t max_block_bytes);
  CountingAllocator(const CountingAllocator&) = delete;
  CountingAllocator& operator=(const CountingAllocator&) = delete;
  ~CountingAllocator();

  [[nodiscard]] Count count() const;
  void reset_peak();

 private:
  class Heap;

  Heap& heap_;
};

}  // namespace heddle::training
