#pragma once

// Hopper's attention kernels, in the order in which a training step launches them.

#include <heddle/cuda/attention/launch.h>

namespace heddle::cuda::attention {

/// The keys and queries of the main backward kernel's tile. Registers bound it: a warpgroup holds 64 keys' dK and dV,
/// at most 128 channels of each, beside its S and dP.
HEDDLE_HOST_DEVICE constexpr int backward_keys(int head_dim) { return head_dim == 256 ? 64 : 128; }
HEDDLE_HOST_DEVICE constexpr int backward_queries(int head_dim) { return head_dim == 64 ? 128 : 64; }

/// Returns whether `main_backward` and `query_gradient` have kernels for a head size. For wider heads, P and dS are
/// stored.
constexpr bool has_fused_backward(int head_dim, bool channels_first) {
  return head_dim <= (channels_first ? 128 : kMaxNarrowHeadDim);
}

/// Returns whether a head size has a variant for a float mask alone, the only one that can add to the mask's gradient.
constexpr bool has_biased_variant(int head_dim, bool channels_first) { return head_dim <= 128 && !channels_first; }

/// Latent attention, as in DeepSeek's models, has wider queries and keys than values. A variant of its own takes such
/// calls when they are plain.
inline constexpr int kLatentHeadDim = 192;
inline constexpr int kLatentValueDim = 128;

inline bool is_latent(const ForwardParams& params) {
  return params.query.columns > kLatentValueDim && params.query.columns <= kLatentHeadDim &&
         params.value.columns <= kLatentValueDim && !params.scores.modifies_scores() &&
         params.dropout.seed == nullptr && params.layout.is_dense() && !params.channels_first &&
         !params.has_expressions();
}

void forward(const ForwardParams& params, cudaStream_t stream);

/// Computes dQ in a fixed order, at the price of recomputing the scores. It includes the backward preprocess.
void query_gradient(const BackwardParams& params, cudaStream_t stream);

/// Computes dK and dV. Unless the plan has left them to `query_gradient`, it also runs the preprocess and computes dQ.
void main_backward(const BackwardParams& params, cudaStream_t stream);

/// Rounds the float32 accumulators into dQ and, where the plan splits heads, into dK and dV.
void convert_accumulators(const BackwardParams& params, cudaStream_t stream);

/// The two kernels that compute wide heads' gradients, a region at a time. The first stores P and dS, and also
/// preprocesses `next_heads`. The second runs their GEMMs with dO, Q and K.
void store_scores(const BackwardParams& params, const Region& region, Range next_heads, cudaStream_t stream);
void gradient_gemms(const BackwardParams& params, const Region& region, cudaStream_t stream);

void bias_gradient(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention
