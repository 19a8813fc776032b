#pragma once

// The `tiled` backend: fused attention on the CPU, in float32. schedule.h cuts a call into tasks, and
// many_queries.cpp and few_queries.cpp have the mainloops.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::tiled {

inline constexpr Features kFeatures = [] {
  using enum Feature;
  return Features{kFloat32, kGroupedHeads, kBand,    kKeyLengths, kBoolMask, kFloatMask, kSoftcap,
                  kAlibi,   kSinks,        kDropout, kLse,        kPacking,  kLayout,    kOrigin};
}();

Refusal limits(const AttentionCall& call);

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::tiled
