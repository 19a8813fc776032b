#pragma once

// The `flash` backend: the fused kernels of `cuda/attention`.

#include <heddle/core/attention_call.h>

#include <optional>
#include <string>

namespace heddle::backends::flash {

/// Why the kernels cannot run this call, or nothing when they can. Reads no tensor's data.
std::optional<std::string> refusal(const AttentionCall& call);

/// The pre-pass over a 4-D CUDA mask [b, h, m, n], for `AttentionCall::mask_summary`. Pass axes that only repeat
/// (stride 0) at size 1. Returns int64 [b, h, ceil(m / kMaskTile), ceil(n / kMaskTile), kMaskTileWords], contiguous.
/// `forward` and `backward` run it themselves on a mask that comes without a summary.
at::Tensor summarize_mask(const at::Tensor& mask);

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::flash
