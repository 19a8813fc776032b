#pragma once

// The sizes of the delta rule's kernels that callers must know.

#include <heddle/cuda/runtime/portable.h>

#include <cstdint>

namespace heddle::cuda::delta {

/// A sequence is cut into chunks of this many tokens, from its own start.
inline constexpr int kChunk = 64;

/// A warp holds 16 rows of the transposed state in registers, which have room for this many key channels.
inline constexpr int kKeyChannels = 128;

/// Forward saves a record of this size for each slot of each value head.
inline constexpr int64_t kRecordBytes = 10112;

/// Each chunk has a slot. Packed sequence n starts at slot `first token / kChunk + n`, which needs no sum over the
/// sequences before it, and leaves some slots empty. `Size` may be a symbolic integer.
template <typename Size>
HEDDLE_HOST_DEVICE Size slots_for(const Size& tokens, const Size& sequences, bool is_packed) {
  return is_packed ? (tokens / kChunk) + sequences : (tokens + (kChunk - 1)) / kChunk * sequences;
}

}  // namespace heddle::cuda::delta
