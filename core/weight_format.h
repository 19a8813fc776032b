#pragma once

#include <cstdint>

namespace heddle {

/// How a matrix's numbers are stored. A matrix in any format but kFloat is quantized: it has scales, and no gradient.
enum class WeightFormat : uint8_t {
  kFloat,   ///< plain numbers of any float type
  kNf4,     ///< QLoRA's 4-bit NormalFloat, with 8-bit scales for blocks of 64: 4.13 bits a number
  kFloat8,  ///< FP8 (E4M3), with one scale that is a power of two
};

}  // namespace heddle
