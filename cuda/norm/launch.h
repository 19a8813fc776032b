#pragma once

// These kernels run LayerNorm or RMSNorm over the rows of a contiguous [rows, width] matrix, in float32 arithmetic. No
// size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/runtime/element_type.h>

#include <cstdint>

namespace heddle::cuda::norm {

struct Problem {
  int64_t rows = 0;
  int64_t width = 0;
  ElementType type = ElementType::kFloat32;            ///< the type of the input, its gradient and the output
  ElementType narrow_type = ElementType::kFloat32;     ///< `type`, or a 16-bit type beside float32
  ElementType parameter_type = ElementType::kFloat32;  ///< `type` or float32
  bool subtracts_mean = true;                          ///< false in RMSNorm, whose mean counts as 0
  float weight_offset = 0;                             ///< is added to the weight
  const void* input = nullptr;
  const void* weight = nullptr;
  float* stats = nullptr;  ///< [rows, 2]: the mean less the row's first entry, and 1 / standard deviation
};

struct ForwardParams : Problem {
  const void* bias = nullptr;  ///< optional
  float epsilon = 0;
  void* output = nullptr;         ///< optional beside `narrow_output`
  void* narrow_output = nullptr;  ///< a copy in `narrow_type` for the next GEMM, when the types differ
};

struct BackwardParams : Problem {
  const void* grad_output = nullptr;  ///< the output's gradient, in `narrow_type`
  void* grad_input = nullptr;         ///< optional
  /// This is optional, and [backward_blocks(rows), 2, width]. It gets parts of the weight's and the bias's gradients,
  /// for the caller to sum.
  float* partial_sums = nullptr;
};

void forward(const ForwardParams& params, cudaStream_t stream);

int backward_blocks(int64_t rows);

void backward(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::norm
