#pragma once

#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda {

/// Neighbouring elements as they lie in memory. Unlike a Vector of T, it holds two 16-bit values in one register, so a
/// load under a condition is not awaited before the next one is issued.
template <typename T, int kSize>
struct Packed {
  using Words = Vector<uint32_t, kSize * sizeof(T) / 4>;

  HEDDLE_DEVICE static Packed load(const void* array, int64_t index) {
    return {*reinterpret_cast<const Words*>(static_cast<const T*>(array) + index)};
  }

  HEDDLE_DEVICE static void store(void* array, int64_t index, const Vector<float, kSize>& floats) {
    Words rounded;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (sizeof(T) == 4) {
        rounded.values[i] = __float_as_uint(floats.values[i]);
      } else if (i % 2 == 0) {
        rounded.values[i / 2] = pack_pair<T>(floats.values[i], floats.values[i + 1]);
      }
    }
    *reinterpret_cast<Words*>(static_cast<T*>(array) + index) = rounded;
  }

  [[nodiscard]] HEDDLE_DEVICE Vector<float, kSize> floats() const {
    Vector<float, kSize> result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if constexpr (sizeof(T) == 4) {
        result.values[i] = __uint_as_float(words.values[i]);
      } else {
        const float2 pair = unpack_pair<T>(words.values[i / 2]);
        result.values[i] = i % 2 == 0 ? pair.x : pair.y;
      }
    }
    return result;
  }

  Words words;
};

}  // namespace heddle::cuda
