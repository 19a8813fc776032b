#pragma once

// The part of GatedDeltaNet between its projections. The module has checked the call.

#include <heddle/backends/delta/mixer/mixer.h>

namespace heddle::autograd {

/// Runs the mixer as one autograd node, and returns only its output, in the forms that the call asks for.
backends::DeltaMixer::Outputs run_delta_mixer(const backends::DeltaMixer::Call& call);

}  // namespace heddle::autograd
