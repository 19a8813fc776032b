#pragma once

// A slab is 16 rows and 32 columns of a wide matrix in a warp's registers, and these are its three products with thin
// matrices of up to 16 columns. No operand passes through shared memory.
//
// Lane (g, q) loads the 8 columns from 8 q of the rows g and g + 8, as two vectors. An MMA would have it hold the
// columns 2 q and 2 q + 1 of every 8. So the MMAs see the slab's columns in another order, and the weights are gathered
// in that order too.

#include <heddle/cuda/mlp/adapters.h>
#include <heddle/cuda/ptx/sm80/operand.cuh>

namespace heddle::cuda::mlp {

inline constexpr int kSlabRows = 16;
inline constexpr int kSlabColumns = 32;
inline constexpr int kSlabHalves = 2;  ///< An MMA takes half of the columns.

using sm80::Operand;
using Accumulator = Vector<float, 8>;  ///< 16 x 16

HEDDLE_DEVICE int lane_row() { return lane_index() / 4; }
HEDDLE_DEVICE int lane_pair() { return 2 * (lane_index() % 4); }
HEDDLE_DEVICE int lane_column() { return 8 * (lane_index() % 4); }

template <typename T>
HEDDLE_DEVICE Accumulator unpacked(const Operand& half) {
  Accumulator floats;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair<T>(half.words[i]);
    floats.values[2 * i] = pair.x;
    floats.values[(2 * i) + 1] = pair.y;
  }
  return floats;
}

template <typename T>
HEDDLE_DEVICE Operand packed(const Accumulator& floats) {
  const auto pair = [&](int i) { return pack_pair<T>(floats.values[2 * i], floats.values[(2 * i) + 1]); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

/// Transposes each of an operand's four 8 x 8 matrices where it is.
HEDDLE_DEVICE Operand with_transposed_quarters(const Operand& operand) {
  const auto& [a, b, c, d] = operand.words;
  return {transpose_pairs(a), transpose_pairs(b), transpose_pairs(c), transpose_pairs(d)};
}

HEDDLE_DEVICE Operand transposed(const Operand& operand) {
  const auto [a, b, c, d] = with_transposed_quarters(operand).words;
  return {a, c, b, d};
}

/// Where a lane's two vectors of a slab lie. Rows from `end_row` read as 0, and are not stored.
struct SlabPlace {
  int64_t row;  ///< the lane's first
  int64_t end_row;
  int64_t column;
};

struct Slab {
  static HEDDLE_DEVICE Slab load(const void* matrix, int64_t stride, const SlabPlace& place) {
    const auto vector = [&](int64_t row) {
      const auto* const source = static_cast<const uint16_t*>(matrix) + (row * stride) + place.column;
      return row < place.end_row ? *reinterpret_cast<const uint4*>(source) : uint4{};
    };
    const uint4 upper = vector(place.row);
    const uint4 lower = vector(place.row + 8);
    return {{{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}}};
  }

  /// Returns the lane's vector of the upper (0) or the lower (1) eight rows.
  [[nodiscard]] HEDDLE_DEVICE uint4 vector(int lower) const {
    return {halves[0].words[lower], halves[0].words[lower + 2], halves[1].words[lower], halves[1].words[lower + 2]};
  }

  /// Calls `visit(row, vector)` for those of the lane's two vectors that are stored.
  template <typename Visit>
  HEDDLE_DEVICE void for_each_vector(const SlabPlace& place, Visit visit) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int64_t row = place.row + (8 * lower);
      if (row < place.end_row) visit(row, vector(lower));
    }
  }

  HEDDLE_DEVICE void store(void* matrix, int64_t stride, const SlabPlace& place) const {
    for_each_vector(place, [&](int64_t row, const uint4& vector) {
      // The compiler would split a plain store of these words in four.
      __stwb(reinterpret_cast<uint4*>(static_cast<uint16_t*>(matrix) + (row * stride) + place.column), vector);
    });
  }

  Operand halves[kSlabHalves];
};

/// Loads a slab's rows of a thin matrix as a left operand, with zeros past `rank`. `row` is the lane's first.
HEDDLE_DEVICE Operand load_thin(const void* matrix, int stride, int rank, int64_t row, int64_t end_row) {
  Operand thin{};
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int64_t own_row = row + (8 * (word % 2));
    const int column = (8 * (word / 2)) + lane_pair();
    const auto* const source = static_cast<const uint16_t*>(matrix) + (own_row * stride) + column;
    if (own_row < end_row && column < rank) thin.words[word] = *reinterpret_cast<const uint32_t*>(source);
  }
  return thin;
}

/// An adapter's weights W [columns, rank] for a warp's columns.
template <typename T>
class SlabWeights {
 public:
  HEDDLE_DEVICE SlabWeights(const AdapterWeight& weight, int64_t first_column, int64_t width) {
    const auto entry = [&](int64_t column, int rank) {
      const int64_t index = (column * weight.column_stride) + (rank * weight.rank_stride);
      if (column >= width || rank >= weight.rank) return 0.F;
      return (weight.is_float32 ? load_floats<float, 1>(weight.data, index) : load_floats<T, 1>(weight.data, index))
          .values[0];
    };
#pragma unroll
    for (int half = 0; half < kSlabHalves; ++half) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int64_t column = first_column + (8 * (lane_row() / 2)) + (4 * half) + (2 * (word / 2)) + (lane_row() % 2);
        const int rank = (8 * (word % 2)) + lane_pair();
        by_column_[half].words[word] = pack_pair<T>(entry(column, rank), entry(column, rank + 1));
      }
      by_rank_[half] = transposed(by_column_[half]);
    }
  }

  /// Returns one half of `slab + thin W^T`.
  [[nodiscard]] HEDDLE_DEVICE Accumulator updated(const Slab& slab, int half, const Operand& thin) const {
    Accumulator sum = unpacked<T>(slab.halves[half]);
    sm80::mma<T>(sum.values, thin, by_column_[half]);
    return sum;
  }

  /// Returns `slab W`.
  [[nodiscard]] HEDDLE_DEVICE Accumulator projection(const Slab& slab) const {
    Accumulator product{};
#pragma unroll
    for (int half = 0; half < kSlabHalves; ++half) sm80::mma<T>(product.values, slab.halves[half], by_rank_[half]);
    return product;
  }

 private:
  Operand by_column_[kSlabHalves];
  Operand by_rank_[kSlabHalves];
};

/// The running sum of `thin^T slab` over a warp's slabs: the gradient of its SlabWeights.
template <typename T>
class SlabSums {
 public:
  HEDDLE_DEVICE void add(const Operand& thin, const Slab& slab) {
    const Operand left = transposed(thin);
#pragma unroll
    for (int half = 0; half < kSlabHalves; ++half) {
      sm80::mma<T>(sums_[half].values, left, with_transposed_quarters(slab.halves[half]));
    }
  }

  /// Calls `visit(column, rank, sum)` for the lane's sums. Columns count from the lane's first.
  template <typename Visit>
  HEDDLE_DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 8 * kSlabHalves; ++i) {
      visit((2 * (i / 4)) + (i % 2), lane_row() + (8 * (i / 2 % 2)), sums_[i / 8].values[i % 8]);
    }
  }

 private:
  Accumulator sums_[kSlabHalves] = {};
};

}  // namespace heddle::cuda::mlp
