#pragma once

// The `tiled` backend: fused attention on the CPU, in float32. Each thread takes whole heads, a tile of scores at a
// time.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::tiled {

inline constexpr Features kFeatures = [] {
  using enum Feature;
  return Features{kFloat32, kGroupedHeads, kBand, kKeyLengths, kBoolMask, kFloatMask, kSinks, kDropout, kLse, kLayout};
}();

Refusal limits(const AttentionCall& call);

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::tiled
