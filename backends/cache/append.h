#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace heddle::backends {

/// Keys and values, each [B, H, tokens, D].
using CachedHeads = std::array<at::Tensor, 2>;

/// Writes each new token's keys and values into the cache's row `slots[b, s]`. All four tensors have one type.
void append_to_cache(const CachedHeads& fresh, const at::Tensor& slots, const CachedHeads& cached);

void append_to_cache_cuda(const CachedHeads& fresh, const at::Tensor& slots, const CachedHeads& cached);

}  // namespace heddle::backends
