#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <heddle/autograd/support/dry_run.h>
#include <heddle/training/support/counting_allocator.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace heddle::training {

/// A storage points to its allocator, and may outlive the dry run. So there is one Heap, which is never destroyed.
class CountingAllocator::Heap : public c10::Allocator {
 public:
  static Heap& instance() {
    static Heap& heap = *new Heap();
    return heap;
  }

  c10::DataPtr allocate(size_t size) override {
    if (!autograd::is_dry_run() || size == 0) return original->allocate(size);
    const std::scoped_lock lock(mutex);
    const auto bytes = static_cast<int64_t>(size);
    count.peak = std::max(count.peak, count.bytes + bytes);
    void* const data = bytes <= max_block_bytes ? zeros(size) : MAP_FAILED;
    TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "DryRun: can't allocate memory for ", size, " bytes");
    blocks_[data] = {size, run};
    count.bytes += bytes;
    return {data, data, release, at::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }

  std::mutex mutex;
  c10::Allocator* original = nullptr;
  int64_t max_block_bytes = 0;
  int64_t run = 0;  ///< the number of the latest dry run, whose blocks alone count
  Count count;

 private:
  static constexpr size_t kLeastMapped = size_t{1} << 16;

  struct Block {
    size_t size;
    int64_t run;
  };

  static void* zeros(size_t size) {
    if (size < kLeastMapped) return std::memset(c10::alloc_cpu(size), 0, size);
    return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }

  static void release(void* data) {
    Heap& heap = instance();
    const std::scoped_lock lock(heap.mutex);
    const auto entry = heap.blocks_.extract(data);
    if (entry.empty()) return heap.original->raw_deallocate(data);
    const Block& block = entry.mapped();
    if (block.run == heap.run) heap.count.bytes -= static_cast<int64_t>(block.size);
    if (block.size < kLeastMapped) return c10::free_cpu(data);
    munmap(data, block.size);
  }

  std::unordered_map<void*, Block> blocks_;
};

CountingAllocator::CountingAllocator(int64_t max_block_bytes) : heap_(Heap::instance()) {
  const std::scoped_lock lock(heap_.mutex);
  TORCH_CHECK(c10::GetCPUAllocator() != &heap_, "DryRun: another one has not ended");
  heap_.original = c10::GetCPUAllocator();
  heap_.max_block_bytes = max_block_bytes;
  heap_.count = {};
  ++heap_.run;
  c10::SetCPUAllocator(&heap_);
  TORCH_CHECK(c10::GetCPUAllocator() == &heap_, "DryRun: the program has a CPU allocator of a higher priority");
}

CountingAllocator::~CountingAllocator() { c10::SetCPUAllocator(heap_.original); }

CountingAllocator::Count CountingAllocator::count() const {
  const std::scoped_lock lock(heap_.mutex);
  return heap_.count;
}

void CountingAllocator::reset_peak() {
  const std::scoped_lock lock(heap_.mutex);
  heap_.count.peak = heap_.count.bytes;
}

}  // namespace heddle::training
