#pragma once

#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>

namespace heddle::cuda::attention {

/// Launches a persistent kernel with one block to an SM, by programmatic dependent launch.
template <typename Storage, typename Arguments>
void launch_persistent(const char* name, void (*kernel)(Arguments), int threads, const Arguments& arguments,
                       cudaStream_t stream) {
  const int blocks = std::min(arguments.schedule.size(), sm_count());
  launch(name, kernel,
         {.blocks = blocks, .threads = threads, .shared_bytes = sizeof(Storage), .programmatic_dependent_launch = true},
         stream, arguments);
}

}  // namespace heddle::cuda::attention
