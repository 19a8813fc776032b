#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/runtime/memory.h>
#include <heddle/training/gpu_memory.h>

namespace heddle {

std::optional<int64_t> free_gpu_memory([[maybe_unused]] c10::Device device) {
  if constexpr (backends::kWithCuda) {
    if (device.is_cuda()) return backends::free_memory_cuda(device);
  }
  return std::nullopt;
}

void limit_gpu_memory([[maybe_unused]] c10::Device device, int64_t bytes) {
  TORCH_CHECK_VALUE(bytes > 0, "limit_gpu_memory: bytes must be positive, but is ", bytes);
  if constexpr (backends::kWithCuda) {
    if (device.is_cuda()) backends::limit_memory_cuda(device, bytes);
  }
}

}  // namespace heddle
