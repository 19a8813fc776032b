#pragma once

#include <heddle/autograd/linear.h>
#include <heddle/autograd/residual_norm.h>

#include <cstdint>

namespace heddle {

enum class Activation : uint8_t { kGelu, kGeluTanh, kRelu, kSilu };

/// Returns `contract(f(expand(input)))` for `input` [..., E]. When `gated`, `expand` has the gate projection's rows and
/// then the up projection's, and the activation is `f(gate) * up`: SwiGLU with kSilu, and GeGLU with a GELU (Shazeer,
/// 2020). On a GPU it is one autograd node, which saves `expand`'s output for backward, and the activation's output too
/// unless it is gated. It follows autocast. A call that is wrong throws c10::ValueError.
HEDDLE_API at::Tensor fused_mlp(const at::Tensor& input, const LinearWeights& expand, const LinearWeights& contract,
                                Activation activation = Activation::kGelu, bool gated = false);

/// For a pre-norm block: adds the residual's update to its stream, and returns `fused_mlp` of the normalized sum. In
/// FP8 the norm's kernel also quantizes that sum.
HEDDLE_API at::Tensor fused_mlp(Residual& residual, const NormWeights& norm, const LinearWeights& expand,
                                const LinearWeights& contract, Activation activation = Activation::kGelu,
                                bool gated = false);

}  // namespace heddle
