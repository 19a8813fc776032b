#pragma once

#include <cstdint>

namespace heddle::cuda {

/// This tells a launcher the type of a tensor's elements.
enum class ElementType : uint8_t { kBool, kFloat16, kBFloat16, kFloat32, kFloat64 };

}  // namespace heddle::cuda
