#pragma once

// The kernels that choose a block layout from Q and K, on either side of the GEMM that scores the blocks. No size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

#include <cstdint>

namespace heddle::cuda::top_k {

/// The channels that move in one load, where the tokens are aligned.
inline constexpr int kVector = 4;

struct MeansParams {
  ElementType type = ElementType::kBFloat16;
  HeadsView tokens;
  bool is_aligned = false;  ///< Whether the rows are dense, and their starts and width are multiples of kVector.
  int block_size = 0;
  const bool* counted = nullptr;  ///< [batch, rows], optional: the tokens that count
  float* means = nullptr;         ///< [batch, heads, blocks, columns]; NaN where no token counts
};

void block_means(const MeansParams& params, cudaStream_t stream);

struct ChoiceParams {
  const float* scores = nullptr;  ///< [matrices, rows, columns]
  bool* layout = nullptr;         ///< [matrices, rows, columns]
  int64_t matrices = 0;
  int rows = 0;
  int columns = 0;
  int k = 0;               ///< at least 1
  bool is_causal = false;  ///< Whether a row keeps its own column among the k, and no later one.
};

/// Keeps each row's k highest scores. Of equal scores the first wins, and NaN counts as -inf.
void keep_highest(const ChoiceParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::top_k
