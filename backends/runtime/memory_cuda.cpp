#include <ATen/Context.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <heddle/backends/runtime/memory.h>
#include <heddle/cuda/runtime/error.h>

#include <algorithm>

namespace heddle::backends {
namespace {

struct CardMemory {
  explicit CardMemory(c10::Device device) {
    at::globalContext().lazyInitDevice(at::kCUDA);
    const c10::cuda::CUDAGuard guard(device);
    index = guard.current_device().index();
    cuda::check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  }

  c10::DeviceIndex index;
  size_t free = 0;
  size_t total = 0;
};

}  // namespace

int64_t free_memory_cuda(c10::Device device) { return static_cast<int64_t>(CardMemory(device).free); }

void limit_memory_cuda(c10::Device device, int64_t bytes) {
  const CardMemory card(device);
  // The user's own settings of the allocator stay, and have the say.
  const std::string settings = c10::CachingAllocator::getAllocatorSettings();
  if (settings.find("expandable_segments") == std::string::npos) {
    c10::CachingAllocator::setAllocatorSettings(settings + (settings.empty() ? "" : ",") + "expandable_segments:True");
  }
  const double fraction = static_cast<double>(bytes) / static_cast<double>(card.total);
  c10::cuda::CUDACachingAllocator::setMemoryFraction(std::min(fraction, 1.0), card.index);
}

}  // namespace heddle::backends
