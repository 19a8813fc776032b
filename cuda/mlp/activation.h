#pragma once

#include <cstdint>

namespace heddle::cuda::mlp {

/// The kernels' names for heddle::Activation.
enum class Function : uint8_t { kGelu, kGeluTanh, kRelu, kSilu };

}  // namespace heddle::cuda::mlp
