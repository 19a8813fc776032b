#pragma once

// Adaptive LayerNorm gives each sample a scale, a shift and a gate. The norm's operation takes a weight and a bias for
// each sample, so the scale and the shift become those.

#include <heddle/autograd/norm.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/backends/norm/norm.h>

namespace heddle::autograd {

/// Checks a scale, a shift or a gate, and returns it with the axes of `input`. An undefined tensor stays undefined.
at::Tensor per_sample(const Checks& check, std::string_view name, const at::Tensor& values, const at::Tensor& input);

/// `checked_norm` for weights that may have a scale and a shift.
backends::Norm::Call modulated_norm(const Checks& check, const at::Tensor& input, const NormWeights& norm, bool rounds);

}  // namespace heddle::autograd
