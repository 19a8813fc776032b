#pragma once

// The `reference` backend: the formula, differentiable to any order, at quadratic memory.

#include <heddle/backends/attention/backend.h>

namespace heddle::backends::reference {

AttentionResult compose(const AttentionCall& call);

}  // namespace heddle::backends::reference
