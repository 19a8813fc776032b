#pragma once

// The operands of the delta rule's matrix products, and the steps on fragments that every GPU takes in the same way. An
// operand is a set of vectors, and element (m, n) of a product is the dot product of the left operand's vector m with
// the right one's vector n.

#include <heddle/cuda/ptx/sm80/operand.cuh>

namespace heddle::cuda::delta {

using sm80::kLeft;
using sm80::kRight;
using sm80::Operand;

/// The vectors are a tile's rows or its columns, from `first_vector`. Their elements start at `first_element`.
template <typename AnyTile, bool kAreRows>
struct TileVectors {
  const AnyTile& tile;
  int first_vector;
  int first_element;

  template <sm80::Side kSide>
  [[nodiscard]] HEDDLE_DEVICE Operand load(int vector, int k, int lane) const {
    return kAreRows ? sm80::load_rows<kSide>(tile, first_vector + vector, first_element + k, lane)
                    : sm80::load_columns<kSide>(tile, first_element + k, first_vector + vector, lane);
  }
};

template <typename AnyTile>
HEDDLE_DEVICE TileVectors<AnyTile, true> rows_in(const AnyTile& tile, int row = 0, int column = 0) {
  return {tile, row, column};
}

template <typename AnyTile>
HEDDLE_DEVICE TileVectors<AnyTile, false> columns_in(const AnyTile& tile, int column = 0, int row = 0) {
  return {tile, column, row};
}

template <typename Vectors>
HEDDLE_DEVICE Operand left_operand(const Vectors& vectors, int k, int lane) {
  return vectors.template load<kLeft>(0, k, lane);
}

/// Which of a chunk's tokens k count towards a token n.
enum Triangle : uint8_t { kEarlier, kOwnAndEarlier, kLater, kOwnAndLater };

/// Adds the product with one triangle of a square tile.
template <typename T, Triangle kTriangle, int kSize, typename Right>
HEDDLE_DEVICE void multiply_add_triangle(Fragment<kSize>& sum, const PackedFragment<kSize>& left, const Right& right) {
  const auto counts = [](int k, int n) {
    if (k == n) return kTriangle == kOwnAndEarlier || kTriangle == kOwnAndLater;
    return (k < n) == (kTriangle == kEarlier || kTriangle == kOwnAndEarlier);
  };
  const Lane lane;
#pragma unroll
  for (int k = 0; k < kSize; k += 16) {
#pragma unroll
    for (int n = 0; n < kSize; n += 16) {
      if (k != n && !counts(k, n)) continue;
      Operand b = right.template load<kRight>(n, k, lane.index);
#pragma unroll
      for (int word = 0; word < (k == n ? 4 : 0); ++word) {
        const auto keeps = [&](int odd) { return counts(lane.column(word % 2, odd), lane.row(word / 2)); };
        b.words[word] &= (keeps(0) ? 0xFFFFU : 0) | (keeps(1) ? 0xFFFF0000U : 0);
      }
      sm80::mma<T>(&sum.values[n / 2], sm80::operand_at(left, k), b);
    }
  }
}

/// Returns the first 16 of some vectors as the rows of a fragment.
template <typename T, int kLength, typename Vectors>
HEDDLE_DEVICE Fragment<kLength> read_fragment(const Vectors& vectors) {
  const int lane = Lane().index;
  Fragment<kLength> fragment;
#pragma unroll
  for (int k = 0; k < kLength; k += 16) {
    const Operand block = left_operand(vectors, k, lane);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float2 pair = unpack_pair<T>(block.words[word]);
      fragment.values[(k / 2) + (2 * word)] = pair.x;
      fragment.values[(k / 2) + (2 * word) + 1] = pair.y;
    }
  }
  return fragment;
}

/// Calls `visit(value, row)` for each element on a block's diagonal, in the lane that holds it.
template <typename Visit>
HEDDLE_DEVICE void for_each_on_diagonal(const Fragment<16>& block, Visit visit) {
  const Lane lane;
  if (lane.row(0) / 2 != lane.column(0, 0) / 2) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float even = block.at(half, half, 0);
    const float odd = block.at(half, half, 1);
    visit(lane.row(0) % 2 == 0 ? even : odd, lane.row(half));
  }
}

/// A lane's entries of an array in shared memory that has one for each of a fragment's columns.
template <int kColumns>
struct ByColumn {
  float2 pairs[kColumns / 8];

  HEDDLE_DEVICE explicit ByColumn(const float* array) {
    const float* const first = array + Lane().column(0, 0);
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) pairs[group] = reinterpret_cast<const float2*>(first)[4 * group];
  }

  [[nodiscard]] HEDDLE_DEVICE float at(int group, int odd) const { return odd != 0 ? pairs[group].y : pairs[group].x; }
};

/// Returns a fragment with each column multiplied by its factor, and all by `common`.
template <int kColumns>
HEDDLE_DEVICE Fragment<kColumns> times(Fragment<kColumns> fragment, const ByColumn<kColumns>& factors,
                                       float common = 1) {
  fragment.for_each([&](float& value, int group, int, int odd) { value *= common * factors.at(group, odd); });
  return fragment;
}

}  // namespace heddle::cuda::delta
