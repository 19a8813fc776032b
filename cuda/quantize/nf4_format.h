#pragma once

// NF4, the 4-bit NormalFloat of QLoRA (Dettmers et al., 2023). A matrix's weights, in row-major order, form blocks of
// 64. Each weight is divided by its block's largest magnitude, and stored as the index of the nearest of 16 levels. A
// byte holds two indices, the first in its upper half.
//
// The blocks' maxima are quantized too, to 8 bits, in groups of 256. That makes 4.13 bits a weight. A group depends on
// no other, so one pass encodes a matrix, and the parts of a packed QKV matrix may differ in scale.

#include <cstdint>

namespace heddle::cuda::nf4 {

inline constexpr int kBlockSize = 64;
inline constexpr int kBlocksPerGroup = 256;
inline constexpr int kGroupSize = kBlockSize * kBlocksPerGroup;
inline constexpr int kLevelCount = 16;

struct Levels {
  float values[kLevelCount];
};

/// Quantiles of the normal distribution, scaled to [-1, 1], from the paper's appendix E.
inline constexpr Levels kLevels{{-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                                 -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
                                 0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
                                 0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1.0F}};

/// A group's maxima. Block b has `least + roots[b]^2 * unit`. The squares lie densest near the least maximum, so that
/// ordinary blocks stay precise beside one with an outlier. A last group repeats its last block's root.
struct Maxima {
  float least;
  float unit;
  uint8_t roots[kBlocksPerGroup];
};

inline constexpr float kLargestRoot = 255;
/// `unit` is this part of the distance from the least maximum to the greatest.
inline constexpr float kUnitPart = 1 / (kLargestRoot * kLargestRoot);
/// The least normal float32. Divisors are raised to it, so that zeros stay zeros.
inline constexpr float kLeastDivisor = 0x1p-126F;

}  // namespace heddle::cuda::nf4
