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

/// Each is a version as CUDA numbers them, such as 12060 for 12.6.
struct CudaVersions {
  int kernels;  ///< the toolkit that compiled them
  int torch;    ///< the one that compiled the LibTorch in this process
  int driver;   ///< the latest that the driver runs
};

/// Why the kernels cannot run beside this LibTorch and this driver, with the remedy; empty if they can.
std::string lack_of_kernels(const CudaVersions& versions);

/// Either of those reasons, for this build and a CUDA device.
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

/// Whether a tensor is one for the kernels that every GPU runs. It warns once if its GPU has none in this build.
bool suits_kernels(const at::Tensor& tensor);

CudaVersions versions_cuda();

/// Such as 90.
int compute_capability_cuda(at::Device device);

}  // namespace heddle::backends
