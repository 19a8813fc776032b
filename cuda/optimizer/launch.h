#pragma once

// Kernels that take a step of AdamW on many float32 parameters at once.

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>

namespace heddle::cuda::optimizer {

/// A parameter's arrays are dense, and all have one layout.
struct Parameter {
  int64_t size = 0;
  const float* gradient = nullptr;
  float* values = nullptr;
  float* exp_avg = nullptr;     ///< AdamW's first moment
  float* exp_avg_sq = nullptr;  ///< AdamW's second moment
};

struct Update {
  float decay = 0;                  ///< the learning rate times the weight decay
  float step_size = 0;              ///< the learning rate over the first moment's bias correction
  float bias_correction2_sqrt = 1;  ///< the square root of the second moment's bias correction
  float one_minus_beta1 = 0;
  float one_minus_beta2 = 0;
  float epsilon = 0;

  float unscale = 1;            ///< multiplies the gradients
  const float* norm = nullptr;  ///< optional: the unscaled gradients' norm, by which they are clipped to `max_norm`
  float max_norm = 0;
};

int64_t count_blocks(std::span<const Parameter> parameters);

/// Writes `count_blocks` sums of the squares of the unscaled gradients, for the caller to add up.
void sum_squares(std::span<const Parameter> parameters, float unscale, float* partial_sums, cudaStream_t stream);

void update(std::span<const Parameter> parameters, const Update& settings, cudaStream_t stream);

}  // namespace heddle::cuda::optimizer
