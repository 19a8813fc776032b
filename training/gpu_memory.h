#pragma once

#include <c10/core/Device.h>
#include <heddle/core/api.h>

#include <cstdint>
#include <optional>

namespace heddle {

/// The bytes of a GPU that no process holds. It is empty in a build without CUDA, and for any other device.
HEDDLE_API std::optional<int64_t> free_gpu_memory(c10::Device device);

/// Makes LibTorch's allocator hold at most `bytes` of a GPU, and throw c10::OutOfMemoryError beyond that. The allocator
/// also grows its segments from then on, in place of adding new ones, which leaves less memory unused between tensors.
/// The CUDA context and NCCL take memory beside the allocator's. It does nothing where `free_gpu_memory` is empty.
HEDDLE_API void limit_gpu_memory(c10::Device device, int64_t bytes);

}  // namespace heddle
