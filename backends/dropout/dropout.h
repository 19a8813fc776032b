#pragma once

#include <heddle/backends/attention/aten/region.h>
#include <heddle/cuda/dropout/mask.h>

namespace heddle::backends {

/// A fresh int64 [1] from the device's default generator. Drawn on the device, it changes when a graph is replayed.
at::Tensor draw_dropout_seed(at::Device device);

/// Bool [batch, heads, queries, keys]: which of a region's probabilities dropout keeps, as the fused kernels decide it.
/// `heads` is the call's count.
at::Tensor region_dropout_mask(const at::Tensor& seed, double dropout_p, int64_t heads, const Region& region);

/// `region_dropout_mask` for all of [B, H, Sq, Sk] `sizes`. It is an operator, so it can be traced and transformed.
at::Tensor dropout_mask(const at::Tensor& seed, double dropout_p, c10::SymIntArrayRef sizes);

/// Dropout's effect on probabilities or on their gradients. Differentiable.
at::Tensor apply_dropout(const at::Tensor& values, const at::Tensor& drawn_mask, double dropout_p);

void fill_dropout_mask_cuda(const cuda::dropout::MaskParams& params, const at::Tensor& drawn_mask);

}  // namespace heddle::backends
