#pragma once

// How operators and YAML spell the values of the public enums, in their order.

#include <heddle/autograd/linear_cross_entropy.h>
#include <heddle/autograd/mlp.h>
#include <heddle/autograd/norm.h>

#include <string>
#include <vector>

namespace heddle::autograd {

inline const std::vector<std::string> kActivationNames{"gelu", "gelu_tanh", "relu", "silu"};
inline const std::vector<std::string> kNormNames{"layer", "rms", "zero_centered_rms"};
inline const std::vector<std::string> kReductionNames{"mean", "sum", "none"};

}  // namespace heddle::autograd
