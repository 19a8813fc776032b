#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace heddle::cuda {

/// Throws std::runtime_error, naming `what` was called and the CUDA error, unless `status` is success.
inline void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next launch is not blamed for it.
  const char* advice = status == cudaErrorNoKernelImageForDevice
                           ? ". Rebuild with this GPU's compute capability in HEDDLE_CUDA_ARCHS"
                           : "";
  throw std::runtime_error(std::string("heddle: ") + what + " failed with " + cudaGetErrorName(status) + ": " +
                           cudaGetErrorString(status) + advice);
}

}  // namespace heddle::cuda
