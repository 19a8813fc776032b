#pragma once

// The sizes that the kernels around the delta rule take.

#include <cstdint>

namespace heddle::cuda::delta {

/// The convolution reads a token and the three before it.
inline constexpr int kConvolutionTaps = 4;

/// Rows start at multiples of this many elements, and have a multiple of as many.
inline constexpr int kRowAlignment = 8;

/// One warp holds a head of the gated norm.
inline constexpr int kMaxNormWidth = 32 * kRowAlignment;

/// The kernels count tokens and heads in 32 bits, with room to look ahead.
inline constexpr int64_t kMaxRows = 1 << 29;

}  // namespace heddle::cuda::delta
