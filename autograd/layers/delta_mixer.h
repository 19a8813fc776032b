#pragma once

// The part of GatedDeltaNet between its projections. The module has checked the call.

#include <heddle/backends/delta/mixer/mixer.h>

namespace heddle::autograd {

/// Returns the mixer's output, from one autograd node.
at::Tensor run_delta_mixer(const backends::DeltaMixer::Call& call);

}  // namespace heddle::autograd
