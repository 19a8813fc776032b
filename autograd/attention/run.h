#pragma once

#include <heddle/autograd/support/checks.h>
#include <heddle/core/attention/call.h>
#include <heddle/core/attention/result.h>

namespace heddle::autograd {

/// Picks a checked call's backend, or throws, and adds what that needs: a dropout seed and the prepass's results.
AttentionCall plan_attention(const Checks& check, AttentionCall call);

/// Plans a checked call and runs it, as one autograd node.
AttentionResult run_attention(const Checks& check, const AttentionCall& call);

}  // namespace heddle::autograd
