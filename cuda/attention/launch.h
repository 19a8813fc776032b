#pragma once

// Launchers of the attention kernels. They throw std::runtime_error when CUDA refuses a launch.

#include <cuda_runtime_api.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::cuda::attention {

/// Fills one MaskTile for each tile of `mask`, in row-major order. A float hides its score when it is -inf or its
/// type's lowest value.
void summarize_mask(const HeadsView& mask, ElementType type, MaskTile* tiles, cudaStream_t stream);

/// Fills the call's KeepSummary, which must be zeroed.
void summarize_keep(const ForwardParams& params, cudaStream_t stream);

/// Fills the layout's block lists from its blocks.
void list_blocks(const Layout& layout, cudaStream_t stream);

/// One family of kernels.
struct Kernels {
  void (*forward)(const ForwardParams& params, cudaStream_t stream);
  BackwardPlan (*plan_backward)(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic);
  void (*backward)(const BackwardParams& params, cudaStream_t stream);
};

/// The kernels that use wgmma and TMA, for 16-bit types. They are only in a build for Hopper.
extern const Kernels kHopperKernels;

/// The mma.sync and cp.async kernels, for every GPU from Ampere on, also in float32, up to kMaxNarrowHeadDim.
extern const Kernels kSm80Kernels;

/// The mma.sync and cp.async kernels for 16-bit calls with up to `most_few_keys` keys.
extern const Kernels kFewKeysKernels;

struct DecodePlan {
  int splits = 1;  ///< the parts that each head's keys are cut into
  int64_t scratch_bytes = 0;
  bool evicts_first = false;  ///< The L2 cache drops K and V before anything else.
};

/// A forward pass for few queries, in 16 bits and up to kMaxNarrowHeadDim. It runs on every GPU, and any family of
/// kernels can run its backward pass.
DecodePlan plan_decode(const ForwardParams& params);
void decode(const ForwardParams& params, const DecodePlan& plan, void* scratch, cudaStream_t stream);

/// Zeroes a packed result's rows that no sequence's queries, or keys, own. Bad lengths make all of its rows NaN.
void clear_gaps(HeadsView tensor, int element_bytes, const Geometry& geometry, bool of_keys, cudaStream_t stream);

/// Most backward passes start with this. For the first `batch_heads` (sequence, query head) pairs, it fills
/// `lse_delta`, and zeroes the dQ accumulator if dQ is atomic. It also zeroes `work_counter`, as many `counters`, and
/// any accumulators of dK and dV.
void backward_preprocess(const BackwardParams& params, int batch_heads, int counters, cudaStream_t stream);

/// A plan with splits ends with this split-K reduction. It adds the float32 `parts` of dK or dV, and rounds them into
/// `sum`.
void reduce_splits(const HeadsView& parts, const HeadsView& sum, ElementType type, cudaStream_t stream);

}  // namespace heddle::cuda::attention
