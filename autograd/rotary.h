#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

namespace heddle {

/// The angles by which each token's pairs of channels turn (Su et al., 2021). RotaryEmbedding makes them from
/// positions; for an image, join the tables of its axes along the pairs.
struct RotaryTables {
  at::Tensor cos;  ///< [S, pairs] or [B, S, pairs], without a gradient. The first 2 * pairs channels of a head turn.
  at::Tensor sin;
  /// Pair n is the channels (2n, 2n + 1), as in Flux. Otherwise it is (n, n + pairs), as in Llama.
  bool interleaved = false;
};

/// Rotates queries or keys [B, H, S, D], in float32 at least. With a `norm_weight` [D], each row first goes through
/// `fused_rms_norm` in the same pass, and the tables may be empty. A call that is wrong throws c10::ValueError.
HEDDLE_API at::Tensor apply_rotary(const at::Tensor& input, const RotaryTables& tables,
                                   const at::Tensor& norm_weight = {}, double eps = 1e-6, bool zero_centered = false);

}  // namespace heddle
