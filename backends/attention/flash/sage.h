#pragma once

// The `sage` backends: a forward pass with INT8 scores, and the backward pass of `flash`.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::sage {

/// The type in which weights and values are multiplied.
enum class Values : uint8_t { kFp8, kFloat16 };

inline constexpr Features kFeatures{Feature::kGroupedHeads, Feature::kBand, Feature::kKeyLengths, Feature::kBoolMask};

Refusal limits(const AttentionCall& call);

/// `forward` and `backward` are only in a build for Hopper.
void forward(Values values, const AttentionCall& call, const AttentionResult& result);
void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::sage
