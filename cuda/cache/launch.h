#pragma once

// Writes the keys and the values of new tokens into a KV cache, in one launch. Rows are dense, and no size is 0.

#include <cuda_runtime_api.h>
#include <heddle/cuda/runtime/heads_view.h>

namespace heddle::cuda::cache {

/// The views count 16-bit words, so that one kernel serves every type.
struct AppendParams {
  HeadsView fresh[2];              ///< the new keys and values, each [B, H, S, D]
  HeadsView cached[2];             ///< each [B, H, capacity, D]
  const int64_t* slots = nullptr;  ///< [B, S], contiguous: each token's row. One outside the cache traps.
};

void append(const AppendParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::cache
