#include <ATen/detail/CUDAHooksInterface.h>
#include <dlfcn.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/backends/runtime/stream_origin.h>
#include <heddle/cuda/runtime/error.h>

#include <array>
#include <atomic>

namespace heddle::backends {

CudaVersions versions_cuda() {
  CudaVersions versions{.kernels = CUDART_VERSION,
                        .torch = static_cast<int>(at::detail::getCUDAHooks().versionCUDART())};
  cuda::check(cudaDriverGetVersion(&versions.driver), "cudaDriverGetVersion");
  return versions;
}

int compute_capability_cuda(at::Device device) {
  // Every call of an operator asks, so the answers are kept.
  static std::array<std::atomic<int>, C10_COMPILE_TIME_MAX_GPUS> known;
  if (!device.has_index()) device.set_index(c10::cuda::current_device());
  std::atomic<int>& capability = known.at(device.index());
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    cuda::check(cudaDeviceGetAttribute(&value, which, device.index()), "cudaDeviceGetAttribute");
    return value;
  };
  if (capability == 0) {
    capability = (10 * attribute(cudaDevAttrComputeCapabilityMajor)) + attribute(cudaDevAttrComputeCapabilityMinor);
  }
  return capability;
}

uint64_t capture_id_cuda(at::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cuda::check(cudaStreamGetCaptureInfo(c10::cuda::getCurrentCUDAStream(), &status, &id), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

void* find_in_libtorch(const char* name) {
  static void* const kLibrary = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return kLibrary != nullptr ? dlsym(kLibrary, name) : nullptr;
}

cuda::ElementType element_type(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBool:
      return cuda::ElementType::kBool;
    case at::kHalf:
      return cuda::ElementType::kFloat16;
    case at::kBFloat16:
      return cuda::ElementType::kBFloat16;
    case at::kFloat:
      return cuda::ElementType::kFloat32;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kDouble, "no kernel takes ", tensor.scalar_type());
      return cuda::ElementType::kFloat64;
  }
}

bool has_aligned_rows(const at::Tensor& tensor, int64_t elements) {
  bool aligned = tensor.stride(3) == 1 &&
                 reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % (elements * tensor.element_size()) == 0;
  for (int axis = 0; axis < 3; ++axis) {
    aligned = aligned && (tensor.size(axis) == 1 || (tensor.stride(axis) > 0 && tensor.stride(axis) % elements == 0));
  }
  return aligned;
}

cuda::HeadsView heads_view(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto size = [&](int axis) { return static_cast<int>(tensor.size(axis)); };
  const auto stride = [&](int axis) { return size(axis) == 1 ? 0 : tensor.stride(axis); };
  return {.data = tensor.data_ptr(),
          .batch = size(0),
          .heads = size(1),
          .rows = size(2),
          .columns = size(3),
          .batch_stride = stride(0),
          .head_stride = stride(1),
          .row_stride = stride(2),
          .column_stride = stride(3)};
}

}  // namespace heddle::backends
