#pragma once

// A gate for each block, such as `s + gate[h, i // 64, j // 64]`, is one number for each strip of a gathered fragment.
// Taking the strips in turn would wait for a load and for a sum in each. Here lane n reads the n-th strip's gate and
// adds to its gradient, and the fragment goes through every step whole.
//
// Only NVRTC includes this file. Its `Generated` also has `kHasBlockGates`, which says that `score` is the call's only
// rule, and that its shared terms and its tables' entries are each the same throughout a strip.

#include <heddle/cuda/attention/common/score_gradients.cuh>

namespace heddle::cuda::attention {

template <int kColumns, bool kTransposed>
class BlockGates {
 public:
  HEDDLE_DEVICE BlockGates(const Expressions& tables, const Place<kTransposed>& place) {
    const Point corner = corner_of(tables, place, place.lane.index % kStrips);
    Generated::for_each_shared_term([&](auto /*axis*/, int number, auto term) { terms_[number] = term(corner); });
  }

  /// Returns the gates that a Prefetch has read, or else reads them.
  HEDDLE_DEVICE static BlockGates of(const Expressions& tables, const Place<kTransposed>& place) {
    return place.terms != nullptr ? *static_cast<const BlockGates*>(place.terms) : BlockGates(tables, place);
  }

  /// Applies `score` to scaled scores, and then the band and the mask.
  HEDDLE_DEVICE void apply(Fragment<kColumns>& scores, const ScoreRules& rules, Place<kTransposed> place) const {
    for_each(scores, rules.expressions, place,
             [](const Point& at, float& score, int, int, int) { score = Generated::score(at, score); });
    // Past the last query, a `score` may be NaN.
    const int own_query = place.of_strip(place.lane.index % kStrips).query;
    if (__any_sync(kAllLanes, own_query + kStrip > place.sequence.query_length)) place.flags |= kBoundary;
    if ((place.flags & (kBoundary | kPartial)) == 0) return;
    scores.template for_each_part<kStrip>(
        [&](Fragment<kStrip>& part, int strip) { detail::hide_scores(part, rules.mask, place.of_strip(strip)); });
  }

  /// Takes `gradients` back through `score`, whose `inputs` are the scaled scores.
  HEDDLE_DEVICE void differentiate(const Fragment<kColumns>& inputs, Fragment<kColumns>& gradients,
                                   const Expressions& tables, const Place<kTransposed>& place, bool sums_tables) const {
    Generated::for_each_table_read([&](auto /*axis*/, auto entry, auto gradient) {
      if (!kTransposed || !sums_tables) return;
      float sums[kStrips][2] = {};
      for_each(gradients, tables, place, [&](const Point& at, float term, int group, int half, int odd) {
        sums[group / 2][half] += gradient(at, inputs.at(group, half, odd), term);
      });
      float own = 0;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        const float sum = sum_over_lanes(sums[strip][0] + sums[strip][1], kWarpSize);
        if (place.lane.index == strip) own = sum;
      }
      detail::add_to_entry(tables, entry(corner_of(tables, place, place.lane.index % kStrips), 0), own);
    });
    for_each(gradients, tables, place, [&](const Point& at, float& gradient, int group, int half, int odd) {
      gradient = Generated::gradient(at, inputs.at(group, half, odd), gradient);
    });
  }

 private:
  static constexpr int kStrips = kColumns / kStrip;

  HEDDLE_DEVICE static Point corner_of(const Expressions& tables, const Place<kTransposed>& place, int strip) {
    const Place<kTransposed> own = place.of_strip(strip);
    return Point::of(tables, own.sequence, own.head, own.query, own.key);
  }

  /// Calls `visit(point, value, group, half, odd)` for each of a lane's elements.
  template <typename Visit>
  HEDDLE_DEVICE void for_each(Fragment<kColumns>& values, const Expressions& tables, const Place<kTransposed>& place,
                              Visit visit) const {
    values.template for_each_part<kStrip>([&](Fragment<kStrip>& part, int strip) {
      float terms[Expressions::kMaxSharedTerms] = {};
      Generated::for_each_shared_term(
          [&](auto /*axis*/, int number, auto) { terms[number] = __shfl_sync(kAllLanes, terms_[number], strip); });
      for_each_point(part, tables, place.of_strip(strip), [&](Point at, float& value, int group, int half, int odd) {
        at.has_terms = true;
        for (int number = 0; number < Expressions::kMaxSharedTerms; ++number) at.terms[number] = terms[number];
        visit(at, value, (2 * strip) + group, half, odd);
      });
    });
  }

  float terms_[Expressions::kMaxSharedTerms] = {};  ///< lane n has those of strip n
};

}  // namespace heddle::cuda::attention
