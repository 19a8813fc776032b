#include <heddle/cuda/runtime/launch.cuh>

#include <map>
#include <mutex>

namespace heddle::cuda {

int sm_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// The limit belongs to the kernel, not to a launch. It only ever rises, so no thread lowers it under another's launch.
void allow_shared_bytes(const char* name, const void* kernel, size_t bytes) {
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, size_t> limits;
  const int device = current_device();
  const std::scoped_lock lock(mutex);
  size_t& limit = limits[{device, kernel}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)), name);
  limit = bytes;
}

}  // namespace heddle::cuda
