#pragma once

// Scales, and the rounding of vectors to FP8.

#include <heddle/cuda/float8/recipe.h>
#include <heddle/cuda/ptx/warp/packed.cuh>

namespace heddle::cuda::float8 {

inline constexpr int kVector = 8;
using Floats = Vector<float, kVector>;

/// A kernel that writes its result in FP8 rounds it to bfloat16 first. The bytes are then those of quantizing what it
/// would otherwise have stored.
template <int kSize>
HEDDLE_DEVICE Vector<float, kSize> as_bfloat16(Vector<float, kSize> floats) {
#pragma unroll
  for (int i = 0; i < kSize; i += 2) {
    const float2 pair = unpack_pair<__nv_bfloat16>(pack_pair<__nv_bfloat16>(floats.values[i], floats.values[i + 1]));
    floats.values[i] = pair.x;
    floats.values[i + 1] = pair.y;
  }
  return floats;
}

HEDDLE_DEVICE Vector<float, 4> four_of(const Floats& floats, int first) {
  return {floats.values[first], floats.values[first + 1], floats.values[first + 2], floats.values[first + 3]};
}

/// What a Source computes at once.
template <int kParts>
struct Computed {
  Floats parts[kParts];
  Floats byproduct;
};

/// Returns the least scale that brings a magnitude below the type's limit. Infinity gets an infinite one, so that an
/// overflow reaches the GEMM's result although the conversion saturates.
HEDDLE_DEVICE float scale_for(float magnitude, Type type) {
  constexpr uint32_t kExponentBits = 0x7F800000;
  return fmaxf(__uint_as_float(__float_as_uint(magnitude) & kExponentBits) * (2 / limit(type)), kLeastScale);
}

/// Returns the inverse of a scale by negating its exponent.
HEDDLE_DEVICE float inverse_of(float scale) {
  return __uint_as_float((2 * __float_as_uint(1.F)) - __float_as_uint(scale));
}

template <int kSize>
HEDDLE_DEVICE float largest_magnitude(const Vector<float, kSize>& floats, float so_far) {
#pragma unroll
  for (const float value : floats.values) so_far = fmaxf(so_far, fabsf(value));
  return so_far;
}

/// Gives each thread of a block the largest of their magnitudes. A kernel's calls need different `kCall`s.
template <int kThreads, int kCall = 0>
HEDDLE_DEVICE float largest_in_block(float magnitude) {
  __shared__ float by_warp[kThreads / kWarpSize];
  magnitude = max_over_lanes(magnitude, kWarpSize);
  if (lane_index() == 0) by_warp[thread_index() / kWarpSize] = magnitude;
  __syncthreads();
  return max_over_lanes(by_warp[lane_index() % (kThreads / kWarpSize)], kThreads / kWarpSize);
}

template <Type kType>
HEDDLE_DEVICE uint32_t round_pair([[maybe_unused]] float low, [[maybe_unused]] float high) {
  uint16_t pair = 0;
#if __CUDA_ARCH__ >= 890
  if constexpr (kType == Type::kE4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
#else
  __trap();
#endif
  return pair;
}

/// Returns the FP8 bytes of `floats` times `factor`.
template <Type kType>
HEDDLE_DEVICE uint32_t round_vector(const Vector<float, 4>& floats, float factor) {
  const auto& [a, b, c, d] = floats.values;
  return round_pair<kType>(a * factor, b * factor) | (round_pair<kType>(c * factor, d * factor) << 16U);
}

template <Type kType>
HEDDLE_DEVICE uint2 round_vector(const Floats& floats, float factor) {
  return {round_vector<kType>(four_of(floats, 0), factor), round_vector<kType>(four_of(floats, 4), factor)};
}

template <Type kType>
HEDDLE_DEVICE float2 widen_pair([[maybe_unused]] uint16_t pair) {
  uint32_t halves = 0;
#if __CUDA_ARCH__ >= 890
  if constexpr (kType == Type::kE4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    halves = __byte_perm(pair, 0, 0x1404);  // E5M2 is the upper byte of a float16.
  }
#endif
  return unpack_pair<__half>(halves);
}

/// Multiplies four FP8 numbers by a power of two up to 1, which is exact unless they fall below the normal range.
template <Type kType>
HEDDLE_DEVICE uint32_t rescaled(uint32_t bytes, float factor) {
  const float2 low = widen_pair<kType>(bytes & 0xFFFFU);
  const float2 high = widen_pair<kType>(bytes >> 16U);
  return round_vector<kType>(Vector<float, 4>{low.x, low.y, high.x, high.y}, factor);
}

template <Type kType>
HEDDLE_DEVICE uint2 rescaled(uint2 bytes, float factor) {
  return {rescaled<kType>(bytes.x, factor), rescaled<kType>(bytes.y, factor)};
}

}  // namespace heddle::cuda::float8
