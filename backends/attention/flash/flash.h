#pragma once

// The `flash` backend runs the fused kernels of `cuda/attention`. A mask comes with its summary, and a layout with its
// block lists.

#include <heddle/backends/attention/flash/families.h>

namespace heddle::backends::flash {

Refusal limits(Instructions instructions, const AttentionCall& call);

/// Whether this build has kernels for the device.
bool runs_on(at::Device device);

/// Allocates the summary of a 4-D mask: a MaskTile for each tile, as int64 [b, h, query tiles, key tiles, words].
at::Tensor empty_mask_summary(const at::Tensor& mask);

/// Runs the prepass, which sorts a mask's tiles into empty, full and partial.
void summarize_mask(const at::Tensor& mask, const at::Tensor& summary);

/// Runs the prepass of a call's `keep`, and returns its KeepSummary.
at::Tensor summarize_keep(const AttentionCall& call);
at::Tensor summarize_keep_cuda(const AttentionCall& call);

/// Allocates the block lists of a 4-D layout, as int32 [b, h, words]: those by query, then those by key.
at::Tensor empty_block_lists(const at::Tensor& layout, int64_t block_size);

void list_blocks(const at::Tensor& layout, int64_t block_size, const at::Tensor& lists);

void forward(Instructions instructions, const AttentionCall& call, const AttentionResult& result);

void backward(Instructions instructions, const AttentionCall& call, const AttentionResult& result,
              const AttentionGradients& gradients);

}  // namespace heddle::backends::flash
