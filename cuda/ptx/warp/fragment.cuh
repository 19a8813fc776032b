#pragma once

// A fragment is a warp's 16 rows of a matrix, spread over its lanes in the layout of an MMA accumulator.
//
// Columns come in groups of 8. In each group a lane holds two neighbouring columns of two rows, 8 apart: element
// (group, half, odd) is at row `8 * half + lane / 4` and column `8 * group + 2 * (lane % 4) + odd`.

#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda {

inline constexpr int kFragmentRows = 16;

/// A Lane is this thread's place in a fragment. Each one reads the index anew. Otherwise the compiler computes every
/// address that depends on it ahead of the mainloop, and spills them.
struct Lane {
  int index = 0;

  HEDDLE_DEVICE Lane() {
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(index));
    __builtin_assume(index >= 0 && index < kWarpSize);
  }

  [[nodiscard]] HEDDLE_DEVICE int row(int half) const { return (8 * half) + (index >> 2); }
  [[nodiscard]] HEDDLE_DEVICE int column(int group, int odd) const { return (8 * group) + (2 * (index & 3)) + odd; }
};

/// Calls `visit(group, half)` for each pair of neighbours that a lane holds.
template <int kColumns, typename Visit>
HEDDLE_DEVICE void for_each_pair(Visit visit) {
#pragma unroll
  for (int pair = 0; pair < kColumns / 4; ++pair) visit(pair / 2, pair % 2);
}

/// A fragment of float32 values, which serves as a GEMM's accumulator.
template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  HEDDLE_DEVICE float& at(int group, int half, int odd) { return values[(4 * group) + (2 * half) + odd]; }
  [[nodiscard]] HEDDLE_DEVICE float at(int group, int half, int odd) const {
    return values[(4 * group) + (2 * half) + odd];
  }

  /// Calls `visit(value, group, half, odd)` for each of the lane's elements.
  template <typename Visit>
  HEDDLE_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(values[i], i / 4, (i / 2) % 2, i % 2);
  }

  /// Calls `visit(part, number)` for each `kWidth` columns, as a fragment of their own.
  template <int kWidth, typename Visit>
  HEDDLE_DEVICE void for_each_part(Visit visit) {
    constexpr int kPartSize = Fragment<kWidth>::kSize;
#pragma unroll
    for (int number = 0; number < kColumns / kWidth; ++number) {
      Fragment<kWidth> part;
#pragma unroll
      for (int i = 0; i < kPartSize; ++i) part.values[i] = values[(number * kPartSize) + i];
      visit(part, number);
#pragma unroll
      for (int i = 0; i < kPartSize; ++i) values[(number * kPartSize) + i] = part.values[i];
    }
  }

  HEDDLE_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& value, int, int half, int) { value *= factors[half]; });
  }

  HEDDLE_DEVICE void scale(float factor) { scale_rows({factor, factor}); }
};

/// A fragment of 16-bit values in pairs, as operand A of a GEMM or on their way to memory.
template <int kColumns>
struct PackedFragment {
  uint32_t pairs[kColumns / 4];

  HEDDLE_DEVICE uint32_t& at(int group, int half) { return pairs[(2 * group) + half]; }
};

/// Rounds `kWidth` columns, from `first_column`.
template <typename T, int kWidth, int kColumns>
HEDDLE_DEVICE PackedFragment<kWidth> pack(const Fragment<kColumns>& fragment, int first_column) {
  PackedFragment<kWidth> packed;
  for_each_pair<kWidth>([&](int group, int half) {
    const int source = (first_column / 8) + group;
    packed.at(group, half) = pack_pair<T>(fragment.at(source, half, 0), fragment.at(source, half, 1));
  });
  return packed;
}

template <typename T, int kColumns>
HEDDLE_DEVICE PackedFragment<kColumns> pack(const Fragment<kColumns>& fragment) {
  return pack<T, kColumns>(fragment, 0);
}

template <typename T>
HEDDLE_DEVICE void store_pair(T* target, float low, float high) {
  if constexpr (sizeof(T) == 4) {
    *reinterpret_cast<float2*>(target) = {low, high};
  } else {
    *reinterpret_cast<uint32_t*>(target) = pack_pair<T>(low, high);
  }
}

/// Stores a fragment's first `rows` rows and `columns` columns (a multiple of 8) straight from the lanes that hold
/// them.
template <typename T, int kColumns>
HEDDLE_DEVICE void store_pairs(const Fragment<kColumns>& fragment, T* corner, int64_t row_stride, int rows,
                               int columns) {
  const Lane lane;
  T* const lines[2] = {corner + (lane.row(0) * row_stride), corner + (lane.row(1) * row_stride)};
  for_each_pair<kColumns>([&](int group, int half) {
    T* const target = lines[half] + lane.column(0, 0) + (8 * group);
    if (lane.row(half) < rows && 8 * group < columns) {
      store_pair(target, fragment.at(group, half, 0), fragment.at(group, half, 1));
    }
  });
}

/// Adds `kCount` values to as many floats in global memory, with one instruction. Only Hopper has that for four.
template <int kCount>
HEDDLE_DEVICE void add_atomically(float* target, const float* values) {
  if constexpr (kCount == 4) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3]));
  } else {
    static_assert(kCount == 1);
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(target), "f"(values[0]));
  }
}

/// Transposes an 8 x 8 matrix of 16-bit values of which each lane holds one pair.
HEDDLE_DEVICE uint32_t transpose_pairs(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace heddle::cuda
