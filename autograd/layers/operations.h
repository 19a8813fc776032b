#pragma once

// The small fused operations as autograd nodes, and the checks of their arguments. The fused attention and the MLP take
// the same arguments for their own parts.

#include <heddle/autograd/linear.h>
#include <heddle/autograd/norm.h>
#include <heddle/autograd/rotary.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/backends/linear/linear.h>
#include <heddle/backends/norm/norm.h>
#include <heddle/backends/rotary/rotary.h>

namespace heddle::autograd {

/// `prefix` goes before "weight" and "bias" in messages. With `rounds`, the result also comes in autocast's type.
backends::Norm::Call checked_norm(const Checks& check, const std::string& prefix, const backends::Norm::Inputs& inputs,
                                  NormType type, double eps, bool rounds);
backends::Norm::Outputs run_norm(const backends::Norm::Call& call);

/// Returns a stand-in for a layer's input, which has the leading axes of `tokens`, and autocast's type for those.
at::Tensor stand_in_with_width(const at::Tensor& tokens, const c10::SymInt& width);
/// `like` has the shape, the type and the device of the layer's input. This casts the weights as `checked_weight` does,
/// decides on FP8, and draws the mask of LoRA's dropout.
backends::Linear::Layer checked_linear(const Checks& check, const std::string& prefix, const at::Tensor& like,
                                       const LinearWeights& weights);
at::Tensor run_linear(const at::Tensor& input, const backends::Linear::Layer& layer);

/// `heads` is [B, H, S, D], and the tables are optional. `norm` is the type of QK-norm, if there is any.
backends::Rotary::Settings checked_rotary(const Checks& check, const at::Tensor& heads, const RotaryTables& tables,
                                          NormType norm, double eps);
backends::Rotary::Outputs run_rotary(const backends::Rotary::Call& call);

}  // namespace heddle::autograd
