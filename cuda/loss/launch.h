#pragma once

// Computes the cross-entropy of each row of contiguous logits in float32 arithmetic, and can write their gradient over
// them. No size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/runtime/element_type.h>

#include <cstdint>

namespace heddle::cuda::loss {

struct Params {
  ElementType type = ElementType::kFloat32;
  int64_t rows = 0;
  int columns = 0;          ///< a multiple of 8
  int classes = 0;          ///< The columns after these are padding, and get a gradient of 0.
  bool may_cluster = true;  ///< A row may take a cluster, where the GPU has them.
  float softcap = 0;        ///< 0 is off
  void* logits = nullptr;
  const int64_t* targets = nullptr;
  int64_t ignore_index = 0;
  float* losses = nullptr;  ///< 0 for an ignored row, and NaN for one whose target is no class

  bool differentiates = false;
  float scale = 1;                    ///< multiplies the gradient
  const float* row_scales = nullptr;  ///< optional; each multiplies its row of the gradient
};

void cross_entropy(const Params& params, cudaStream_t stream);

}  // namespace heddle::cuda::loss
