#pragma once

// Launchers of the attention kernels. They throw std::runtime_error when CUDA refuses a launch.

#include <cuda_runtime_api.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::cuda::attention {

/// Fills one MaskTile for each tile of `mask`, in row-major order. A float hides its score when it is -inf or its
/// type's lowest value.
void summarize_mask(const HeadsView& mask, ElementType type, MaskTile* tiles, cudaStream_t stream);

/// Fills the layout's lists from its blocks.
void list_blocks(const Layout& layout, cudaStream_t stream);

void forward(const ForwardParams& params, cudaStream_t stream);

BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic);

void backward(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention
