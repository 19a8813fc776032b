#pragma once

// Many terms of an expression, such as a table's reads, depend on the query alone, on the key alone or on their
// distance. A warp computes each of those once for a fragment, spread over its lanes, and hands them round by shuffles.

#include <heddle/cuda/attention/expressions/generated.cuh>
#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda::attention {

template <int kColumns, bool kTransposed>
class SharedTerms {
 public:
  /// `corner` is the fragment's first row and column.
  HEDDLE_DEVICE SharedTerms(const Point& corner, const Lane& lane) {
    Generated::for_each_shared_term([&]<Axis kAxis>(Along<kAxis>, int number, auto term) {
      const auto at = [&](int row, int column) {
        return term(kTransposed ? corner.moved(column, row) : corner.moved(row, column));
      };
      float* const values = values_[number];
      if constexpr (kAxis == kAlongRows) {
        for (int half = 0; half < 2; ++half) values[half] = at(lane.row(half), 0);
      } else {
        // Diagonal n has `column - row = n - 15`. A lane's lie up to 7 from its columns, so fewer groups fit a round.
        constexpr bool kIsDiagonal = kAxis == Axis::kDiagonal;
        constexpr int kGroupsInRound = kIsDiagonal ? 3 : 4;
        const int first = lane.column(0, 0) + (kIsDiagonal ? 7 - lane.row(0) : 0);
        float round = 0;
#pragma unroll
        for (int group = 0; group < (kColumns / 8) + (kIsDiagonal ? 1 : 0); ++group) {
          if (group % kGroupsInRound == 0) round = at(kIsDiagonal ? kFragmentRows - 1 : 0, (8 * group) + lane.index);
          for (int odd = 0; odd < 2; ++odd) {
            values[(2 * group) + odd] = __shfl_sync(kAllLanes, round, first + (8 * (group % kGroupsInRound)) + odd);
          }
        }
      }
    });
  }

  /// Returns the point of a lane's element, with its terms.
  [[nodiscard]] HEDDLE_DEVICE Point added_to(Point at, int group, int half, int odd) const {
    at.has_terms = true;
    Generated::for_each_shared_term([&]<Axis kAxis>(Along<kAxis>, int number, auto) {
      const int own_group = kAxis == Axis::kDiagonal ? group + 1 - half : group;
      at.terms[number] = values_[number][kAxis == kAlongRows ? half : (2 * own_group) + odd];
    });
    return at;
  }

 private:
  static constexpr Axis kAlongRows = kTransposed ? Axis::kKey : Axis::kQuery;

  float values_[Expressions::kMaxSharedTerms][(kColumns / 4) + 2];
};

}  // namespace heddle::cuda::attention
