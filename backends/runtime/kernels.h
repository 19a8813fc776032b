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

/// Why a build for the compute capabilities `built`, such as {80, 90}, has no kernels for a GPU; empty if it has.
std::string lack_of_kernels(int capability, at::ArrayRef<int> built);

/// The same for this build and a CUDA device.
std::string lack_of_kernels(at::Device device);

/// While one lives, a Hopper GPU runs the kernels of other GPUs, in all threads. It is how tests reach them.
class WithoutHopper {
 public:
  WithoutHopper();
  WithoutHopper(const WithoutHopper&) = delete;
  WithoutHopper& operator=(const WithoutHopper&) = delete;
  ~WithoutHopper();

  static bool is_active();
};

bool runs_hopper_kernels(at::Device device);

/// Whether a tensor is one for the kernels that every GPU runs.
inline bool suits_kernels(const at::Tensor& tensor) {
  return tensor.is_cuda() && tensor.scalar_type() != at::kDouble && tensor.sym_numel() != 0;
}

/// Such as 90.
int compute_capability_cuda(at::Device device);

/// Whether the device's current stream is being captured in a graph.
bool is_capturing_cuda(at::Device device);

}  // namespace heddle::backends
