#pragma once

// The mma.sync kernels, in the order in which a training step launches them.

#include <heddle/cuda/attention/launch.h>

namespace heddle::cuda::attention::sm80 {

void forward(const ForwardParams& params, cudaStream_t stream);

/// Plans the backward pass. Defined beside the main backward kernel, whose tiles it depends on.
BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic);

/// The main backward kernel computes dK and dV, and also dQ unless the plan leaves it to `query_gradient`.
void main_backward(const BackwardParams& params, cudaStream_t stream);

/// Scales and rounds the float32 accumulator into dQ.
void convert_dq_accumulator(const BackwardParams& params, cudaStream_t stream);

/// Computes dQ in a fixed order, at the price of recomputing the scores.
void query_gradient(const BackwardParams& params, cudaStream_t stream);

void bias_gradient(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention::sm80
