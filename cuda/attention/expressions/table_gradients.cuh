#pragma once

// The main backward kernel sums the gradients of the tables that `score` reads. Scores that read the same entry along a
// row, a column or a diagonal of a fragment are summed in registers first, so only a general gather needs an atomic for
// each score. The fragments are transposed: their rows are keys.

#include <heddle/cuda/attention/common/scores.cuh>

namespace heddle::cuda::attention {
namespace detail {

HEDDLE_DEVICE void add_to_entry(const Expressions& tables, int entry, float term) {
  if (term == 0) return;
  if constexpr (Generated::kSumsExactly) {
    const uint32_t range = (__float_as_uint(term) >> 26U) % kExactSums;
    atomicAdd(static_cast<double*>(tables.grad_reals) + (int64_t{entry} * kExactSums) + range, double{term});
  } else {
    atomicAdd(static_cast<float*>(tables.grad_reals) + entry, term);
  }
}

/// A whole warp calls this. All of its lanes often have the same entry, as past a clamp, and then share one atomic.
HEDDLE_DEVICE void add_to_entries(const Expressions& tables, int entry, float term) {
  if (__all_sync(kAllLanes, entry == __shfl_sync(kAllLanes, entry, 0))) {
    const float sum = sum_over_lanes(term, kWarpSize);
    term = lane_index() == 0 ? sum : 0;
  }
  add_to_entry(tables, entry, term);
}

/// Returns the column whose sum `sum_columns` gives a lane in a round.
HEDDLE_DEVICE int summed_column(const Lane& lane, int round) {
  return lane.column((4 * round) + (lane.row(0) / 2), lane.row(0) % 2);
}

/// Takes 8 rows of values, spread over the lanes as half of a fragment is, and calls `add(round, sum)` for each 32
/// columns. Each exchange halves the values that a lane holds, until it has one column's.
template <int kGroups, typename Add>
HEDDLE_DEVICE void sum_columns(const float (&values)[kGroups][2], const Lane& lane, Add add) {
  const int row = lane.row(0);
#pragma unroll
  for (int first = 0; first < kGroups; first += 4) {
    float held[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) held[n] = first + (n / 2) < kGroups ? values[first + (n / 2)][n % 2] : 0;
#pragma unroll
    for (int count = 4; count > 0; count /= 2) {
      const bool is_upper = (row & count) != 0;
#pragma unroll
      for (int n = 0; n < count; ++n) {
        const float received = __shfl_xor_sync(kAllLanes, is_upper ? held[n] : held[n + count], 4 * count);
        held[n] = (is_upper ? held[n + count] : held[n]) + received;
      }
    }
    add(first / 4, held[0]);
  }
}

/// Moves each row of a fragment left by its number, so that column n holds the diagonal `column - row = n - 16`.
template <int kColumns>
HEDDLE_DEVICE void skew(const Fragment<kColumns>& terms, const Lane& lane, float (&diagonals)[(kColumns / 8) + 2][2]) {
  constexpr int kGroups = kColumns / 8;
  // The lower eight rows move by a whole group more than the upper eight, which needs no shuffle.
  const auto folded = [&](int group, int odd) {
    const auto term = [&](int own, int half) { return own >= 0 && own < kGroups ? terms.at(own, half, odd) : 0.0F; };
    return term(group - 2, 0) + term(group - 1, 1);
  };
  const int pair = lane.index % 4;
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const int steps = odd + lane.row(0);
    const int source = (lane.index - pair) + ((pair + (steps / 2)) % 4);
    const auto own = [&](int group) { return steps % 2 == 1 ? folded(group, 1) : folded(group, 0); };
#pragma unroll
    for (int group = 0; group < kGroups + 2; ++group) {
      diagonals[group][odd] = __shfl_sync(kAllLanes, pair < steps / 2 ? own(group + 1) : own(group), source);
    }
  }
}

template <Axis kAxis, int kColumns, typename Entry>
HEDDLE_DEVICE void add_terms(Fragment<kColumns>& terms, const Fragment<kColumns>& inputs, const Expressions& tables,
                             const Place<true>& place, Entry entry) {
  const Point corner = Point::of(tables, place.sequence, place.head, place.query, place.key);
  const Lane& lane = place.lane;
  const auto add_all_to = [&](int shared_entry) {
    float sums[2][2] = {};
    terms.for_each([&](float term, int, int half, int odd) { sums[half][odd] += term; });
    const float sum = sum_over_lanes((sums[0][0] + sums[0][1]) + (sums[1][0] + sums[1][1]), kWarpSize);
    add_to_entry(tables, shared_entry, lane.index == 0 ? sum : 0);
  };
  if constexpr (kAxis == Axis::kNone) {
    add_all_to(entry(corner, 0));
  } else if constexpr (kAxis == Axis::kKey) {
    float sums[2] = {0, 0};
    terms.for_each([&](float term, int, int half, int) { sums[half] += term; });
    for (float& sum : sums) sum = sum_over_lanes(sum, 4);
    const int half = lane.index % 2;
    add_to_entry(tables, entry(corner.moved(0, lane.row(half)), 0),
                 lane.index % 4 >= 2 ? 0 : (half == 0 ? sums[0] : sums[1]));
  } else if constexpr (kAxis == Axis::kQuery) {
    float sums[kColumns / 8][2] = {};
    terms.for_each([&](float term, int group, int, int odd) { sums[group][odd] += term; });
    sum_columns(sums, lane, [&](int round, float sum) {
      add_to_entry(tables, entry(corner.moved(summed_column(lane, round), 0), 0), sum);
    });
  } else if constexpr (kAxis == Axis::kDiagonal) {
    constexpr int kRounds = ceil_div(kColumns + kFragmentRows, kWarpSize);
    int entries[kRounds];
    bool are_equal = true;
#pragma unroll
    for (int n = 0; n < kRounds; ++n) {
      entries[n] = entry(corner.moved(summed_column(lane, n), kFragmentRows), 0);
      are_equal &= entries[n] == __shfl_sync(kAllLanes, entries[0], 0);
    }
    // Far from the main diagonal, clamps and buckets give a whole fragment one entry.
    if (__all_sync(kAllLanes, are_equal)) return add_all_to(entries[0]);
    float diagonals[(kColumns / 8) + 2][2];
    skew(terms, lane, diagonals);
    sum_columns(diagonals, lane, [&](int round, float sum) { add_to_entries(tables, entries[round], sum); });
  } else {
    for_each_point(terms, tables, place, [&](const Point& at, float term, int group, int half, int odd) {
      add_to_entry(tables, entry(at, inputs.at(group, half, odd)), term);
    });
  }
}

}  // namespace detail

/// `inputs` are what `score` was given, and `gradients` are those of its results.
template <int kColumns>
HEDDLE_DEVICE void add_table_gradients(const Fragment<kColumns>& inputs, const Fragment<kColumns>& gradients,
                                       const Expressions& tables, const Place<true>& place) {
  Generated::for_each_table_read([&]<Axis kAxis>(Along<kAxis>, auto entry, auto gradient) {
    Fragment<kColumns> terms = gradients;
    for_each_point(terms, tables, place, [&](const Point& at, float& term, int group, int half, int odd) {
      term = gradient(at, inputs.at(group, half, odd), term);
    });
    detail::add_terms<kAxis>(terms, inputs, tables, place, entry);
  });
}

}  // namespace heddle::cuda::attention
