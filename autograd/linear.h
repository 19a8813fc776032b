#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>
#include <heddle/core/weight_format.h>

namespace heddle {

/// LoRA's update of a projection (Hu et al., 2021) is `dropout(input) @ down^T @ up^T`. Undefined tensors mean no
/// update.
struct LoraWeights {
  at::Tensor down;       ///< A, [R, E]
  at::Tensor up;         ///< B times alpha / rank, [N, R]
  double dropout_p = 0;  ///< in [0, 1); a function applies it whenever it is not 0
  /// Declares that `up` is block-diagonal with this many equal blocks, as it is when the adapters of several parts are
  /// stacked. A function may then skip the entries outside those blocks, and give them a gradient of 0.
  int64_t blocks = 1;
};

/// A whole linear layer, as the fused functions take it. `FusedLinear::weights` returns a module's.
struct LinearWeights {
  at::Tensor weight;  ///< [N, E], as nn::Linear holds it
  at::Tensor bias;    ///< [N], optional
  LoraWeights lora;
  at::Tensor scales;  ///< the quantization scales, if `weight` is quantized
  WeightFormat format = WeightFormat::kFloat;
};

/// Projects `input` [..., E] to [..., N] and adds LoRA's update in place, as one autograd node. It follows autocast. A
/// call that is wrong throws c10::ValueError.
HEDDLE_API at::Tensor fused_linear(const at::Tensor& input, const LinearWeights& weights);

}  // namespace heddle
