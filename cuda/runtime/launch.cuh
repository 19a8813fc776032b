#pragma once

#include <heddle/cuda/runtime/error.h>
#include <heddle/cuda/runtime/grid.h>
#include <heddle/cuda/runtime/dispatch.cuh>

#include <limits>

namespace heddle::cuda {

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

/// Returns an attribute of the current device.
inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "cudaDeviceGetAttribute");
  return value;
}

/// Lets a kernel have at least this much dynamic shared memory on the current device.
void allow_shared_bytes(const char* name, const void* kernel, size_t bytes);

/// Launches a kernel; `name` stands for it in errors.
template <typename... Parameters, typename... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
            const Arguments&... arguments) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw std::runtime_error(std::string("heddle: ") + name + " needs more blocks than CUDA can launch");
  }
  if (grid.shared_bytes > 0) allow_shared_bytes(name, reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.programmatic_dependent_launch && device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{.gridDim = static_cast<unsigned>(grid.blocks),
                                  .blockDim = static_cast<unsigned>(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace heddle::cuda
