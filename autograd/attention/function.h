#pragma once

// The autograd node behind the attention functions.

#include <heddle/autograd/support/checks.h>
#include <heddle/core/attention/call.h>

#include <string_view>
#include <vector>

namespace heddle::autograd {

enum AttentionOutput : uint8_t { kOutput, kLse, kProbabilities, kDropoutMask };

/// Runs a checked call on the first of the backends that can. The results are in the order of AttentionOutput; those
/// that neither the call nor the backend asks for are undefined or left off.
std::vector<at::Tensor> run_attention(const Checks& check, const AttentionCall& call, std::string_view backend_names);

}  // namespace heddle::autograd
