#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

namespace heddle {

/// The cosines and sines of rotary position embeddings (RoPE; Su et al., 2021). RotaryEmbedding makes them from
/// positions. For an image, concatenate the tables of its axes along the last axis.
struct RotaryTables {
  at::Tensor cos;  ///< [S, pairs] or [B, S, pairs], with no gradient. A head's first 2 * pairs channels are rotated.
  at::Tensor sin;
  /// Pair n is the channels (2n, 2n + 1), as in Flux. Otherwise it is (n, n + pairs), as in Llama.
  bool interleaved = false;
};

/// Rotates queries or keys [B, H, S, D], in float32 at least. With a `norm_weight` [D], each row first goes through
/// `fused_rms_norm` in the same pass, and the tables may be empty. A call that is wrong throws c10::ValueError.
HEDDLE_API at::Tensor apply_rotary(const at::Tensor& input, const RotaryTables& tables,
                                   const at::Tensor& norm_weight = {}, double eps = 1e-6, bool zero_centered = false);

}  // namespace heddle
