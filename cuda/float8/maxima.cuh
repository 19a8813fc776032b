#pragma once

// What the three launches that round a matrix tell each other through its Maxima.

#include <heddle/cuda/float8/launch.h>
#include <heddle/cuda/float8/rounding.cuh>

namespace heddle::cuda::float8 {

/// A whole warp must call this.
HEDDLE_DEVICE float largest_of(const float (&by_block)[kSampleBlocks]) {
  static_assert(kSampleBlocks == 4 * kWarpSize);
  const auto [a, b, c, d] = load_floats<float, 4>(by_block, 4 * lane_index()).values;
  return max_over_lanes(fmaxf(fmaxf(a, b), fmaxf(c, d)), kWarpSize);
}

HEDDLE_DEVICE float sampled_scale(const Maxima& maxima, Type type) {
  return scale_for(largest_of(maxima.of_sample), type) * headroom(type);
}

/// Floats that are not negative are ordered as their bits are.
HEDDLE_DEVICE void raise_atomically(float& maximum, float value) {
  atomicMax(reinterpret_cast<uint32_t*>(&maximum), __float_as_uint(value));
}

/// Asks for the third launch if a magnitude was too large for the scale that it was rounded with.
HEDDLE_DEVICE void check_scale(Maxima& maxima, float scale, float magnitude, Type type) {
  if (const float needed = scale_for(magnitude, type); needed > scale) raise_atomically(maxima.needed_scale, needed);
}

}  // namespace heddle::cuda::float8
