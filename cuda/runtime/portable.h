#pragma once

/// Marks arithmetic that kernels and host code share, in headers that g++ compiles too.
#ifdef __CUDACC__
#define HEDDLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HEDDLE_HOST_DEVICE inline
#endif

namespace heddle::cuda {

template <typename T>
HEDDLE_HOST_DEVICE constexpr T ceil_div(T count, T size) {
  return (count + size - 1) / size;
}

// std::min and std::max return references, which device code cannot take to a constant.
HEDDLE_HOST_DEVICE constexpr int smaller(int a, int b) { return a < b ? a : b; }
HEDDLE_HOST_DEVICE constexpr int larger(int a, int b) { return a < b ? b : a; }
HEDDLE_HOST_DEVICE constexpr int clamped(int x, int low, int high) { return smaller(larger(x, low), high); }

}  // namespace heddle::cuda
