#pragma once

#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/error.h>
#include <heddle/cuda/ptx/warp/math.cuh>

#include <limits>

namespace heddle::cuda {

struct Grid {
  int64_t blocks = 1;
  int threads = 0;
  size_t shared_bytes = 0;
  int cluster = 1;  ///< the blocks in a cluster
  /// Only Hopper has this, and the kernel must begin with `wait_for_earlier_kernels`.
  bool programmatic_dependent_launch = false;
};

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

inline int sm_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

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
  if (grid.programmatic_dependent_launch) {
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

/// These turn a run-time value into a template argument of the generic lambda `body`.
template <typename Body>
void with_flag(bool flag, Body body) {
  flag ? body.template operator()<true>() : body.template operator()<false>();
}

template <typename Body>
void with_16_bit_type(ElementType type, Body body) {
  type == ElementType::kFloat16 ? body.template operator()<__half>() : body.template operator()<__nv_bfloat16>();
}

template <typename Body>
void with_float_type(ElementType type, Body body) {
  type == ElementType::kFloat32 ? body.template operator()<float>() : with_16_bit_type(type, body);
}

}  // namespace heddle::cuda
