#pragma once

#include <cstdint>

namespace heddle::cuda::mlp {

/// These are in the order of heddle::Activation.
enum class Function : uint8_t { kGelu, kGeluTanh, kRelu, kSilu };

}  // namespace heddle::cuda::mlp
