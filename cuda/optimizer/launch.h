#pragma once

// These kernels take a step of AdamW on many float32 parameters at once.

#include <cuda_runtime_api.h>
#include <heddle/cuda/runtime/element_type.h>

#include <cstdint>
#include <span>

namespace heddle::cuda::optimizer {

/// A parameter's arrays are dense, and all have one layout.
struct Parameter {
  int64_t size = 0;
  const float* gradient = nullptr;
  float* values = nullptr;
  float* average = nullptr;     ///< AdamW's first moment
  float* square = nullptr;      ///< its second
  void* narrow_copy = nullptr;  ///< optional: it gets the new values in 16 bits
};

struct Update {
  float decay = 0;              ///< the learning rate times the weight decay
  float step_size = 0;          ///< the learning rate over the first moment's bias correction
  float square_correction = 1;  ///< the root of the second moment's
  float average_rate = 0;       ///< 1 - beta1
  float square_rate = 0;        ///< 1 - beta2
  float epsilon = 0;

  float unscale = 1;            ///< multiplies the gradients
  const float* norm = nullptr;  ///< Given their norm after that, they are also clipped to `max_norm`.
  float max_norm = 0;
  ElementType narrow_type = ElementType::kBFloat16;
};

int64_t count_blocks(std::span<const Parameter> parameters);

/// Writes `count_blocks` sums of the squares of the unscaled gradients, for the caller to add up.
void sum_squares(std::span<const Parameter> parameters, float unscale, float* partial_sums, cudaStream_t stream);

void update(std::span<const Parameter> parameters, const Update& settings, cudaStream_t stream);

}  // namespace heddle::cuda::optimizer
