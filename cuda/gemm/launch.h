#pragma once

// Sums the rows of a contiguous matrix in float32, in a fixed order: a bias's gradient, or the parts of a gradient that
// other kernels' blocks have left. No size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/runtime/element_type.h>

#include <cstdint>

namespace heddle::cuda::gemm {

struct RowSum {
  ElementType type = ElementType::kFloat32;
  ElementType sum_type = ElementType::kFloat32;
  int64_t rows = 0;
  int64_t width = 0;
  const void* matrix = nullptr;
  void* sum = nullptr;
};

int64_t scratch_floats(const RowSum& problem);

void sum_rows(const RowSum& problem, float* scratch, cudaStream_t stream);

}  // namespace heddle::cuda::gemm
