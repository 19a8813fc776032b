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

/// One architecture's mainloops.
struct Kernels {
  void (*forward)(const ForwardParams& params, cudaStream_t stream);
  BackwardPlan (*plan_backward)(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic);
  void (*backward)(const BackwardParams& params, cudaStream_t stream);
};

/// wgmma and TMA, for 16-bit types. Only in a build for Hopper.
extern const Kernels kHopperKernels;

/// mma.sync and cp.async, for every GPU from Ampere on and also for float32, up to kMaxNarrowHeadDim.
extern const Kernels kSm80Kernels;

/// The same instructions, for calls with `has_few_keys`.
extern const Kernels kFewKeysKernels;

/// The first step of most backward passes. For the first `matrices` key heads of all sequences, it fills `row_terms`
/// and zeroes dQ's `sums` if they are to be added to. It also zeroes `work_counter`, and as many `counters`.
void prepare_rows(const BackwardParams& params, int matrices, int counters, cudaStream_t stream);

/// The last step of a plan with splits: adds the float32 `parts` of dK or dV, and rounds them into `sum`.
void add_splits(const HeadsView& parts, const HeadsView& sum, ElementType type, cudaStream_t stream);

}  // namespace heddle::cuda::attention
