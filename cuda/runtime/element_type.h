#pragma once

#include <cstdint>

namespace heddle::cuda {

/// The type of a tensor's elements, as a launcher takes it.
enum class ElementType : uint8_t { kBool, kFloat16, kBFloat16, kFloat32, kFloat64 };

}  // namespace heddle::cuda
