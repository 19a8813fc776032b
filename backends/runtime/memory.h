#pragma once

// The GPU's side of training/gpu_memory.h.

#include <c10/core/Device.h>

#include <cstdint>

namespace heddle::backends {

int64_t free_memory_cuda(c10::Device device);

void limit_memory_cuda(c10::Device device, int64_t bytes);

}  // namespace heddle::backends
