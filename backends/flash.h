#pragma once

// The `flash` backend: the fused kernels of `cuda/attention`. It expects a mask to come with its summary.

#include <heddle/backends/backend.h>

namespace heddle::backends::flash {

Refusal refusal(const AttentionCall& call);

/// Whether this build has kernels for the device.
bool runs_on(at::Device device);

/// Room for the summary of a 4-D mask: a MaskTile for each tile, as int64 [b, h, query tiles, key tiles, words].
at::Tensor empty_mask_summary(const at::Tensor& mask);

/// The pre-pass, which sorts a mask's tiles into empty, full and partial.
void summarize_mask(const at::Tensor& mask, const at::Tensor& summary);

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::flash
