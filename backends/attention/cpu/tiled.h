#pragma once

// The `tiled` backend: fused attention on the CPU, in float32. Each thread takes whole heads, a tile of scores at a
// time.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::tiled {

Refusal refusal(const AttentionCall& call);

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::tiled
