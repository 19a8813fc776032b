#pragma once

// The size of the delta rule's workspace, which host code can read without the CUDA toolkit.

#include <heddle/cuda/delta/limits.h>

namespace heddle::cuda::delta {

/// For each chunk, backward stores S, dS and U in 16 bits, in slices of this many value channels.
inline constexpr int kWorkspaceChannels = 64;
inline constexpr int64_t kWorkspaceSliceBytes = int64_t{2} * kWorkspaceChannels * ((2 * kKeyChannels) + kChunk);

constexpr int64_t workspace_bytes(int64_t slots, int64_t value_heads, int64_t value_channels) {
  return kWorkspaceSliceBytes * slots * value_heads * ceil_div<int64_t>(value_channels, kWorkspaceChannels);
}

}  // namespace heddle::cuda::delta
