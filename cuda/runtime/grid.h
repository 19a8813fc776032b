#pragma once

#include <cstddef>
#include <cstdint>

namespace heddle::cuda {

struct Grid {
  int64_t blocks = 1;
  int threads = 0;
  size_t shared_bytes = 0;
  int cluster = 1;  ///< the blocks in a cluster
  /// GPUs before Hopper ignore this. The kernel must be compiled for each GPU, and begin with
  /// `wait_for_earlier_kernels`.
  bool programmatic_dependent_launch = false;
};

/// Returns the current device's number of SMs.
int sm_count();

}  // namespace heddle::cuda
