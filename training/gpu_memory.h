#pragma once

#include <c10/core/Device.h>
#include <heddle/core/api.h>

#include <cstdint>
#include <optional>

namespace heddle {

/// Returns a GPU's free memory in bytes. The result is empty in a build without CUDA, and for any other device.
HEDDLE_API std::optional<int64_t> free_gpu_memory(c10::Device device);

/// Makes LibTorch's allocator hold at most `bytes` of a GPU, and throw c10::OutOfMemoryError beyond that. The call also
/// turns on the allocator's expandable segments, which reduce fragmentation. The limit does not include the memory of
/// the CUDA context and of NCCL. The call does nothing where `free_gpu_memory` is empty.
HEDDLE_API void limit_gpu_memory(c10::Device device, int64_t bytes);

}  // namespace heddle
