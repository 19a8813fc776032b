#pragma once

// How a matrix is rounded to FP8. The kernels and their composed twin share these constants.
//
// A scale is a power of two, so a number rounds alike under every scale unless it falls below FP8's normal range. The
// scale of a whole matrix is the larger of two: the one that fits its largest magnitude, and `headroom` times the one
// that fits a sample of its rows. The second nearly always wins, and is known before the matrix has been read.

#include <heddle/cuda/runtime/portable.h>

#include <cstdint>

namespace heddle::cuda::float8 {

enum class Type : uint8_t {
  kE4m3,  ///< for weights and activations
  kE5m2,  ///< for gradients, which need the wider range
};

inline constexpr int kSampleStride = 32;        ///< The sample has the rows 0, 32, 64 and so on.
inline constexpr int kAlignment = 16;           ///< An FP8 GEMM sums over a multiple of this many numbers.
inline constexpr int64_t kMaxRowWidth = 49152;  ///< The kernels hold a row that has its own scale in shared memory.
/// The floor of every scale. A matrix of zeros needs one, and the product of two is still a normal float32.
inline constexpr float kLeastScale = 0x1p-60F;

/// Scaled magnitudes stay below this power of two, which is the type's largest.
HEDDLE_HOST_DEVICE constexpr float limit(Type type) { return type == Type::kE4m3 ? 0x1p8F : 0x1p15F; }

HEDDLE_HOST_DEVICE constexpr float headroom(Type type) { return type == Type::kE4m3 ? 8 : 32; }

/// Returns the length of a transposed copy's rows, which end in zeros.
template <typename Count>
HEDDLE_HOST_DEVICE constexpr Count padded(const Count& rows) {
  return (rows + (kAlignment - 1)) / kAlignment * kAlignment;
}

}  // namespace heddle::cuda::float8
