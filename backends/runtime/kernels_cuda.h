#pragma once

// From tensors to what launchers take.

#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::backends {

/// Makes a tensor's device the current one while it lives.
class LaunchScope {
 public:
  explicit LaunchScope(const at::Tensor& tensor) : guard_(tensor.device()) {}

  [[nodiscard]] cudaStream_t stream() const { return c10::cuda::getCurrentCUDAStream(guard_.current_device().index()); }

 private:
  c10::cuda::CUDAGuard guard_;
};

/// Uninitialized memory from LibTorch's allocator, for the current device and stream. A tensor would cost the host
/// more.
template <typename T>
c10::DataPtr scratch(int64_t count) {
  return c10::cuda::CUDACachingAllocator::get()->allocate(count * sizeof(T));
}

/// Looks for a function among the libraries that LibTorch has loaded, since a second copy of one in the process may be
/// of another version. Returns null where LibTorch holds its own inside.
void* find_in_libtorch(const char* name);

cuda::ElementType element_type(const at::Tensor& tensor);

/// Null for an undefined tensor.
template <typename T = void>
T* address_of(const at::Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr;
}

/// Returns whether the last of four axes is dense, and its runs start at multiples of `elements`.
bool has_aligned_rows(const at::Tensor& tensor, int64_t elements);

/// Of a 4-D tensor, with stride 0 on its axes of size 1. Empty for an undefined tensor.
cuda::HeadsView heads_view(const at::Tensor& tensor);

}  // namespace heddle::backends
