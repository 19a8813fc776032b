#pragma once

// Rotary's backward pass over a whole projection to Q, K and V, for a layer in FP8.

#include <heddle/backends/attention/qkv_layout.h>
#include <heddle/backends/rotary/rotary.h>

namespace heddle::backends {

/// The inputs, or their gradients. Without QK-norm the pass reads no input.
struct PackedRotaryInputs {
  at::Tensor qkv;  ///< [B, S, channels]
  at::Tensor query_norm;
  at::Tensor key_norm;
};

/// Serves the Float8Gradient of `gradients.qkv`. Returns false, and writes nothing, if there is none or the kernel
/// cannot. `incoming` is packed as `qkv` is, and with QK-norm must be `gradients.qkv` itself.
bool packed_backward_to_float8_cuda(const QkvLayout& packing, const Rotary::Settings& settings,
                                    const PackedRotaryInputs& inputs, const at::Tensor& incoming,
                                    const PackedRotaryInputs& gradients);

}  // namespace heddle::backends
