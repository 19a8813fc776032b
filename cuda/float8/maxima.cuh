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

/// A launch of kSampleBlocks blocks calls this to find the largest row factor.
template <int kThreads>
HEDDLE_DEVICE void survey_row_factors(const Copies& copies) {
  if (copies.row_factors == nullptr) return;
  float largest = 0;
  for (int64_t row = (block_index() * kThreads) + thread_index(); row < copies.rows; row += kSampleBlocks * kThreads) {
    largest = fmaxf(largest, copies.row_factors[row]);
  }
  largest = largest_in_block<kThreads, 1>(largest);
  if (thread_index() == 0) copies.maxima->of_row_factors[block_index()] = largest;
}

/// A whole warp must call this, in a later launch. The transposed copy's scale is the plain copy's times the result.
HEDDLE_DEVICE float largest_row_factor(const Copies& copies) {
  return copies.row_factors != nullptr ? largest_of(copies.maxima->of_row_factors) : 1;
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
