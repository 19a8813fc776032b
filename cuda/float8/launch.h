#pragma once

// The kernels that round a matrix to FP8, as recipe.h says. They need compute capability 8.9. Every array is contiguous
// and aligned to 32 bytes, and no size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/float8/recipe.h>
#include <heddle/cuda/runtime/element_type.h>

namespace heddle::cuda::float8 {

inline constexpr int64_t kTileSide = 128;
inline constexpr int kSampleBlocks = 128;

/// The scratch memory through which the launches for one matrix pass on what they have seen.
struct alignas(16) Maxima {
  float of_sample[kSampleBlocks];       ///< the largest magnitude that each block of the sample has read
  float of_row_factors[kSampleBlocks];  ///< the same for the row factors
  float needed_scale;                   ///< 0, unless a number was too large for the sample's scale
};

/// The FP8 copies of one [rows, width] matrix. Each copy is optional, and comes with its scale.
struct Copies {
  Type type = Type::kE4m3;
  int64_t rows = 0;
  int64_t width = 0;  ///< a multiple of kAlignment
  void* plain = nullptr;
  float* plain_scale = nullptr;
  void* transposed = nullptr;  ///< [width, padded(rows)]
  float* transposed_scale = nullptr;
  const float* row_factors = nullptr;  ///< [rows], optional: powers of two that multiply the transposed copy's rows
  float* partial_sums = nullptr;       ///< optional: parts of the rows' sum, by default one for each kTileSide rows
  Maxima* maxima = nullptr;
};

/// `type` is bfloat16, or for E4M3 also float32. Only E5M2 takes row factors and gives partial sums.
void quantize(ElementType type, const void* matrix, const Copies& copies, cudaStream_t stream);

/// Writes the transposed copy and its scale from the plain ones. Only E5M2 takes row factors.
void transpose(const Copies& copies, cudaStream_t stream);

/// Writes a bfloat16 matrix in E4M3, with a scale for each row. The width is at most kMaxRowWidth.
void quantize_rows(const void* matrix, int64_t rows, int64_t width, void* values, float* scales, cudaStream_t stream);

/// An E4M3 matrix in which each row has a scale for every `part_width` columns, which is a multiple of kAlignment.
struct RowParts {
  void* values = nullptr;
  int64_t rows = 0;
  int64_t width = 0;
  int part_width = 0;
  float* part_scales = nullptr;  ///< [rows, ceil(width / part_width)]
};

/// Gives each row the largest of its parts' scales, and rescales the other parts in place.
void join_scales(const RowParts& parts, float* row_scales, cudaStream_t stream);

}  // namespace heddle::cuda::float8
