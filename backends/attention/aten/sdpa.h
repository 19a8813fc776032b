#pragma once

// The `sdpa` backends: LibTorch's scaled_dot_product_attention. What it has no argument for becomes a dense mask.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::sdpa {

enum class Kernel : uint8_t { kAny, kCudnn, kFlash, kEfficient };

Refusal limits(const AttentionCall& call, Kernel kernel);

AttentionResult compose(const AttentionCall& call, Kernel kernel);

}  // namespace heddle::backends::sdpa
