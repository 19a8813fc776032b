#pragma once

#include <cstdint>

namespace heddle::cuda::mlp {

/// The kernels' names for heddle::Activation.
enum class Function : uint8_t { kGelu, kGeluTanh, kRelu, kSilu };

/// The forward kernel for FP8 holds a row of the activation in shared memory.
inline constexpr int64_t kMaxFloat8Width = 49152;

}  // namespace heddle::cuda::mlp
