#pragma once

// The `flash` backend: the fused kernels of `cuda/attention`. A mask comes with its summary, a layout with its lists.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::flash {

enum class Mainloop : uint8_t { kHopper, kSm80 };

/// Hopper's where it can run: on that GPU, for 16-bit types.
Mainloop best_mainloop(const AttentionCall& call);

Refusal refusal(Mainloop mainloop, const AttentionCall& call);

/// Whether this build has kernels for the device.
bool runs_on(at::Device device);

/// Room for the summary of a 4-D mask: a MaskTile for each tile, as int64 [b, h, query tiles, key tiles, words].
at::Tensor empty_mask_summary(const at::Tensor& mask);

/// The pre-pass, which sorts a mask's tiles into empty, full and partial.
void summarize_mask(const at::Tensor& mask, const at::Tensor& summary);

/// Room for the lists of a 4-D layout, as int32 [b, h, words]: those by query, then those by key.
at::Tensor empty_block_lists(const at::Tensor& layout, int64_t block_size);

void list_blocks(const at::Tensor& layout, int64_t block_size, const at::Tensor& lists);

void forward(Mainloop mainloop, const AttentionCall& call, const AttentionResult& result);

void backward(Mainloop mainloop, const AttentionCall& call, const AttentionResult& result,
              const AttentionGradients& gradients);

}  // namespace heddle::backends::flash
