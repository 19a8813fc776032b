#pragma once

#include <cstdint>

namespace heddle::cuda::mlp {

/// The kernels' names for heddle::Activation.
enum class Function : uint8_t { kGelu, kGeluTanh, kRelu, kSilu };

/// The largest rank of an adapter whose GEMMs run in the activation's kernels. Their registers hold no more.
inline constexpr int kMaxAdapterRank = 16;

}  // namespace heddle::cuda::mlp
