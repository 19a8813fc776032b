#pragma once

// Hopper's kernels, in the order in which a training step launches them.

#include <heddle/cuda/attention/launch.h>

namespace heddle::cuda::attention {

/// The main backward kernel's tile. Registers bound it: a warpgroup holds 64 keys' dK and dV, at most 128 channels of
/// each, beside its scores and their gradients.
HEDDLE_HOST_DEVICE constexpr int backward_keys(int head_dim) { return head_dim == 256 ? 64 : 128; }
HEDDLE_HOST_DEVICE constexpr int backward_queries(int head_dim) { return head_dim == 64 ? 128 : 64; }

/// Whether `key_gradients` and `query_gradient` have kernels for such heads. The others' scores are stored.
constexpr bool has_fused_backward(int head_dim, bool channels_first) {
  return head_dim <= (channels_first ? 128 : kMaxNarrowHeadDim);
}

void forward(const ForwardParams& params, cudaStream_t stream);

/// The main backward kernel: the rows' terms, dK and dV, and dQ unless the plan leaves that to `query_gradient`.
void key_gradients(const BackwardParams& params, cudaStream_t stream);

/// Scales and rounds `sums` into dQ.
void convert_query_sums(const BackwardParams& params, cudaStream_t stream);

/// dQ in a fixed order, at the price of recomputing the scores.
void query_gradient(const BackwardParams& params, cudaStream_t stream);

/// In place of the last two, for each region: P and dS into memory, then their products with dO, Q and K. The first
/// also prepares the rows of `next_matrices`.
void store_scores(const BackwardParams& params, const Region& region, Range next_matrices, cudaStream_t stream);
void multiply_stored_scores(const BackwardParams& params, const Region& region, cudaStream_t stream);

void bias_gradient(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention
