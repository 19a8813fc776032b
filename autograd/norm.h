#pragma once

// Normalization over the last axis of `input` [..., E], computed in float32 at least. Weights and biases are [E], of
// any float type, and may be undefined. The result has the input's shape and type, under autocast too. A call that is
// wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <cstdint>

namespace heddle {

enum class NormType : uint8_t {
  kLayer,
  kRms,
  kZeroCenteredRms,  ///< RMSNorm that multiplies by 1 + weight, as Gemma does.
};

/// A norm gives `(normalized * weight + bias) * (1 + scale) + shift`. Each of those tensors is optional.
struct NormWeights {
  at::Tensor weight;  ///< [E]
  at::Tensor bias;    ///< [E]
  NormType type = NormType::kLayer;
  double eps = 1e-5;
  /// Adaptive LayerNorm's modulation (Peebles and Xie, 2023), with a row for each sample of an input [B, ..., E]. It is
  /// [B, E] or [B, 1, ..., E], where B may be 1.
  at::Tensor scale;
  at::Tensor shift;  ///< shaped as `scale`
};

/// LayerNorm or RMSNorm, as `norm` describes it. On a GPU it is one kernel.
HEDDLE_API at::Tensor fused_norm(const at::Tensor& input, const NormWeights& norm = {});

HEDDLE_API at::Tensor fused_layer_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                                       double eps = 1e-5);

/// RMSNorm (Zhang and Sennrich, 2019). With `zero_centered` it multiplies by 1 + weight.
HEDDLE_API at::Tensor fused_rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps = 1e-6,
                                     bool zero_centered = false);

}  // namespace heddle
