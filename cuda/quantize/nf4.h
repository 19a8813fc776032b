#pragma once

// The kernels that convert a contiguous matrix to NF4 and back.

#include <cuda_runtime_api.h>
#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/quantize/nf4_format.h>
#include <heddle/cuda/runtime/element_type.h>

namespace heddle::cuda::nf4 {

/// A thread converts this many weights at once: one word of indices.
inline constexpr int kWeightsPerWord = 8;

/// A matrix in both forms. Each array is aligned to what a thread reads of it at once.
struct Matrix {
  ElementType type = ElementType::kFloat32;
  int64_t count = 0;  ///< the number of weights, a positive multiple of kWeightsPerWord
  void* floats = nullptr;
  uint32_t* indices = nullptr;
  Maxima* maxima = nullptr;  ///< one for each group
};

/// Writes `indices` and `maxima`. A weight that is not finite makes its whole group decode to such values.
void encode(const Matrix& matrix, cudaStream_t stream);

/// Writes `floats`.
void decode(const Matrix& matrix, cudaStream_t stream);

/// Writes the E4M3 copies of what `decode` would give in bfloat16. It reads only `indices` and `maxima`.
void decode_to_float8(const Matrix& matrix, const float8::Copies& copies, cudaStream_t stream);

}  // namespace heddle::cuda::nf4
