#pragma once

// The mma.sync kernels, in the order in which a training step launches them.

#include <heddle/cuda/attention/launch.h>

namespace heddle::cuda::attention::sm80 {

void forward(const ForwardParams& params, cudaStream_t stream);

/// It lives with the main backward kernel, whose tiles it depends on.
BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic);

/// The main backward kernel: dK and dV, and dQ unless the plan leaves that to `query_gradient`.
void key_gradients(const BackwardParams& params, cudaStream_t stream);

/// Scales and rounds `sums` into dQ.
void convert_query_sums(const BackwardParams& params, cudaStream_t stream);

/// dQ in a fixed order, at the price of recomputing the scores.
void query_gradient(const BackwardParams& params, cudaStream_t stream);

void bias_gradient(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention::sm80
