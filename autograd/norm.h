#pragma once

// Normalization. A call that is wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

namespace heddle {

/// LayerNorm over the last axis of `input` [..., E], computed in float32 at least. `weight` and `bias` are [E], of any
/// float type. The result has the input's shape and type, under autocast too.
HEDDLE_API at::Tensor fused_layer_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                                       double eps = 1e-5);

}  // namespace heddle
