#pragma once

// Which of our kernels this build has. A file named *_cuda.cpp is compiled only with them, so calls into one stand
// under `if constexpr (kWithCuda)`.

#include <ATen/core/Tensor.h>

namespace heddle::backends {

#ifdef HEDDLE_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

#ifdef HEDDLE_WITH_HOPPER
inline constexpr bool kWithHopper = true;
#else
inline constexpr bool kWithHopper = false;
#endif

/// Whether a tensor is one for the kernels that every GPU runs.
inline bool suits_kernels(const at::Tensor& tensor) {
  return tensor.is_cuda() && tensor.scalar_type() != at::kDouble && tensor.sym_numel() != 0;
}

/// Such as 90.
int compute_capability_cuda(at::Device device);

/// Whether the device's current stream is being captured in a graph.
bool is_capturing_cuda(at::Device device);

}  // namespace heddle::backends
