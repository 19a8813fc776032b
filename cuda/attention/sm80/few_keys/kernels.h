#pragma once

// Kernels for rows of scores so short that a warp's registers hold them whole: windows of an image, short texts,
// and cross-attention to a prompt. Such calls are bound by memory and by the fixed cost of a tile, so Hopper uses
// these too.

#include <heddle/cuda/attention/launch.h>

namespace heddle::cuda::attention::sm80::few_keys {

void forward(const ForwardParams& params, cudaStream_t stream);
BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic);
void backward(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention::sm80::few_keys
