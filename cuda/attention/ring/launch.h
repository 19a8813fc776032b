#pragma once

// Ring attention adds up its blocks' results in float32 with this kernel. Rows are dense, and no size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/runtime/element_type.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::attention {

/// Each row of `sum` becomes `sum_weight * sum + part_weight * part`.
struct AccumulateParams {
  ElementType type = ElementType::kFloat32;  ///< the part's
  HeadsView sum;
  HeadsView part;
  HeadsView sum_weights;  ///< float32, with one column; without them both weights are 1
  HeadsView part_weights;
};

void accumulate(const AccumulateParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention
