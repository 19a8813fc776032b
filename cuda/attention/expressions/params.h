#pragma once

// A caller's `score` and `keep` become code, which NVRTC compiles into the mainloops. These structs hold what that code
// reads at run time, so that new values and sizes compile nothing.

#include <heddle/cuda/attention/common/geometry.h>
#include <heddle/cuda/attention/prepass/mask_summary.h>

namespace heddle::cuda::attention {

class CompiledKernels;

/// A byte for each tile of kMaskTile by kMaskTile scores, with its kVisible and kUnkept.
struct KeepSummary {
  uint8_t* flags = nullptr;  ///< [heads, rows, key_tiles]
  int64_t head_stride = 0;   ///< 0 where all heads have the same
  int key_tiles = 0;
  bool is_by_sequence = false;  ///< Each sequence then has the rows that it has in backward's per-query buffers.

  /// Positions past the end get the last tile.
  [[nodiscard]] HEDDLE_HOST_DEVICE uint8_t& at(const Sequence& sequence, int head, int query, int key) const {
    const int64_t row =
        ((is_by_sequence ? sequence.padded_offset : 0) + smaller(query, sequence.query_length - 1)) / kMaskTile;
    return flags[(head * head_stride) + (row * key_tiles) + smaller(key / kMaskTile, key_tiles - 1)];
  }
};

/// Under the deterministic flag, an entry of a table's gradient is this many float64 sums, each of the terms whose
/// exponents lie in one range of 8. Such terms add without rounding, so the order of the atomics does not matter.
inline constexpr int kExactSums = 32;

struct Expressions {
  static constexpr int kMaxNumbers = 32;
  static constexpr int kMaxSharedTerms = 3;

  CompiledKernels* kernels = nullptr;  ///< on the host; null without expressions
  bool has_score = false;
  const float* reals = nullptr;       ///< the float tables, end to end
  const int64_t* integers = nullptr;  ///< the others
  void* grad_reals = nullptr;         ///< zeroed: a float, or kExactSums doubles, for each of `reals`
  int numbers[kMaxNumbers] = {};      ///< for each table in turn, its offset and then its sizes
  KeepSummary keep;
};

}  // namespace heddle::cuda::attention
