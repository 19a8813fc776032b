#pragma once

// How a block holds a row: each thread has the same few columns of every row and of every array.

#include <heddle/cuda/norm/launch.h>
#include <heddle/cuda/ptx/warp/math.cuh>

namespace heddle::cuda::norm {

inline constexpr int kVector = 4;
inline constexpr int kHeld = 2 * kVector;  // a thread's entries of a row
inline constexpr int kMaxThreads = kMaxWidth / kHeld;

using Held = Vector<float, kHeld>;

template <typename InputType, typename RoundedType, typename ParameterType, bool kIsAligned, bool kHasSamples>
struct Variant {
  using Input = InputType;
  using Rounded = RoundedType;
  using Parameter = ParameterType;
  static constexpr int kSize = kIsAligned ? kVector : 1;  ///< the entries that move in one load or store
  static constexpr bool kPerSample = kHasSamples;         ///< see Problem::samples
};

/// Returns the column of a thread's `i`-th entry. Neighbouring threads have neighbouring vectors.
HEDDLE_DEVICE int column_of(int i) {
  return (((i / kVector * static_cast<int>(blockDim.x)) + thread_index()) * kVector) + (i % kVector);
}

/// A thread's share of one row, in any of the arrays. Columns past the end read as 0, as does an absent array.
template <typename V>
struct RowPart {
  const Problem& problem;
  int row;

  template <typename T>
  [[nodiscard]] HEDDLE_DEVICE Held load(const void* array) const {
    Vector<T, V::kSize> vectors[kHeld / V::kSize] = {};
    for_each_vector<T>(array,
                       [&](int i, const T* source) { vectors[i / V::kSize] = load_vector<T, V::kSize>(source); });
    Held held;
    for (int i = 0; i < kHeld; ++i) held.values[i] = static_cast<float>(vectors[i / V::kSize].values[i % V::kSize]);
    return held;
  }

  template <typename T>
  HEDDLE_DEVICE void store(void* array, const Held& held) const {
    for_each_vector<T>(array, [&](int first, const T* target) {
      Vector<float, V::kSize> vector;
      for (int i = 0; i < V::kSize; ++i) vector.values[i] = held.values[first + i];
      store_floats<T>(const_cast<T*>(target), 0, vector);
    });
  }

  /// Applies dropout to the update, or to its gradient.
  [[nodiscard]] HEDDLE_DEVICE Held dropped(Held held) const {
    if (problem.seed == nullptr) return held;
    const dropout::Stream bits(*problem.seed, 0);
#pragma unroll
    for (int i = 0; i < kHeld; i += 2) {
      const uint32_t draws = dropout::pair_of_draws(bits, row, column_of(i));
      for (int odd = 0; odd < 2; ++odd) {
        const bool stays = problem.threshold.keeps(static_cast<uint16_t>(draws >> (16 * odd)));
        held.values[i + odd] = stays ? __fmul_rn(held.values[i + odd], problem.keep_scale) : 0;
      }
    }
    return held;
  }

 private:
  template <typename T, typename Visit>
  HEDDLE_DEVICE void for_each_vector(const void* array, Visit visit) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += kVector) {
      const T* const start = static_cast<const T*>(array) + (int64_t{row} * problem.width) + column_of(first);
      const int remaining = array != nullptr ? problem.width - column_of(first) : 0;
      for (int i = 0; i < kVector; i += V::kSize) {
        if (i < remaining) visit(first + i, start + i);
      }
    }
  }
};

/// Gives each thread the row's first entry.
HEDDLE_DEVICE float first_entry(const Held& held) {
  __shared__ float first;
  if (thread_index() == 0) first = held.values[0];
  __syncthreads();
  return first;
}

/// Gives each thread the row's means of what the threads have summed. Calls that follow each other must alternate their
/// `turn`, which saves a second barrier.
template <int kCount>
HEDDLE_DEVICE Vector<float, kCount> row_means(Vector<float, kCount> sums, int width, bool turn) {
  __shared__ Vector<float, kCount> by_warp[2][kMaxThreads / kWarpSize];
  for (float& sum : sums.values) sum = sum_over_lanes(sum, kWarpSize);
  if (lane_index() == 0) by_warp[turn][thread_index() / kWarpSize] = sums;
  __syncthreads();
  sums = lane_index() * kWarpSize < static_cast<int>(blockDim.x) ? by_warp[turn][lane_index()] : decltype(sums){};
  for (float& sum : sums.values) sum = __fdividef(sum_over_lanes(sum, kWarpSize), static_cast<float>(width));
  return sums;
}

/// A thread's running sums of one parameter's gradient. They lie in shared memory, since the registers are
/// full.
class ColumnSums {
 public:
  HEDDLE_DEVICE explicit ColumnSums(int number, bool is_used = true) {
    extern __shared__ __align__(16) float all_sums[];
    own_ = all_sums + (number * kHeld * blockDim.x);
    for (int i = 0; is_used && i < kHeld; i += kVector) store_floats<float, kVector>(own_, column_of(i), {});
  }

  /// Adds `term(i)` to the sum of each entry i, and returns the sums.
  template <typename Term>
  HEDDLE_DEVICE Held add(Term term) const {
    Held held;
#pragma unroll
    for (int first = 0; first < kHeld; first += kVector) {
      auto sums = load_floats<float, kVector>(own_, column_of(first));
      for (int i = 0; i < kVector; ++i) held.values[first + i] = sums.values[i] += term(first + i);
      store_floats<float>(own_, column_of(first), sums);
    }
    return held;
  }

  [[nodiscard]] HEDDLE_DEVICE Held totals() const {
    return add([](int) { return 0.F; });
  }

 private:
  float* own_;
};

}  // namespace heddle::cuda::norm
