#pragma once

// The `materialized` backend: batched matrix products around the fused softmax. It saves the probabilities and the
// dropout mask, for its backward pass and for the caller.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::materialized {

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::materialized
