#pragma once

// The built-in kernels give a tile that is gathered from a layout only the scale and the bias. NVRTC includes this file
// before each kernel, and its constrained overloads then take those tiles in place of the general templates. A gathered
// fragment is strips of 16 columns from anywhere, and each strip is an ordinary fragment. So the dense code applies
// every rule, a strip at a time.

#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/common/variant.cuh>
#include <heddle/cuda/attention/expressions/block_gates.cuh>

namespace heddle::cuda::attention {
namespace detail {

/// One strip of a gathered fragment, with the place, the flags and the shared terms that it would have in a dense tile.
template <bool kTransposed>
class GatheredStrip {
 public:
  HEDDLE_DEVICE GatheredStrip(const ScoreRules& rules, const Place<kTransposed>& whole, int number)
      : place_(whole.of_strip(number)),
        terms_(Point::of(rules.expressions, place_.sequence, place_.head, place_.query, place_.key), place_.lane) {
    // Past the last query, a `score` may be NaN.
    if (Generated::kHasScore && place_.query + kStrip > place_.sequence.query_length) place_.flags |= kBoundary;
    if constexpr (Generated::kHasKeep) {
      place_.flags |= rules.expressions.keep.at(place_.sequence, place_.head, place_.query, place_.key) & kUnkept;
    }
    if constexpr (Generated::kHasScore) place_.terms = &terms_;
  }

  GatheredStrip(const GatheredStrip&) = delete;

  [[nodiscard]] HEDDLE_DEVICE const Place<kTransposed>& place() const { return place_; }

 private:
  Place<kTransposed> place_;
  SharedTerms<kStrip, kTransposed> terms_;
};

/// Gives a strip its part of a fragment's row statistics or dropout bits.
template <typename Whole>
struct FromGroup {
  const Whole& whole;
  int first;

  [[nodiscard]] HEDDLE_DEVICE float2 lse_log2(int group, int half) const { return whole.lse_log2(first + group, half); }
  [[nodiscard]] HEDDLE_DEVICE float2 delta(int group, int half) const { return whole.delta(first + group, half); }
  [[nodiscard]] HEDDLE_DEVICE float2 shift(int group, int half) const { return whole.shift(first + group, half); }
  [[nodiscard]] HEDDLE_DEVICE bool any_shift() const { return whole.any_shift(); }
  [[nodiscard]] HEDDLE_DEVICE float2 factors(int group, int half, float kept) const {
    return whole.factors(first + group, half, kept);
  }
};

}  // namespace detail

/// A gathered fragment has no corner, so only its block gates are read ahead.
template <typename V, int kColumns, bool kTransposed>
  requires(V::kGathers)
class Prefetch<V, kColumns, kTransposed> {
 public:
  HEDDLE_DEVICE Prefetch(const ScoreRules& rules, const Place<kTransposed>& place) : gates_(rules.expressions, place) {}

  [[nodiscard]] HEDDLE_DEVICE Place<kTransposed> added_to(Place<kTransposed> place) const {
    if constexpr (Generated::kHasBlockGates) place.terms = &gates_;
    return place;
  }

 private:
  BlockGates<kColumns, kTransposed> gates_;
};

/// Serves the forward pass, which needs no derivatives. All strips are modified before any is masked, so that no branch
/// stands between their reads of a table.
template <typename V, int kColumns, bool kTransposed, typename OnSlope>
  requires(V::kGathers)
HEDDLE_DEVICE float apply_rules(Fragment<kColumns>& scores, const ScoreRules& rules, const Place<kTransposed>& place,
                                OnSlope /*on_slope*/) {
  if constexpr (Generated::kHasBlockGates) {
    scale_scores(scores, rules.scale);
    BlockGates<kColumns, kTransposed>::of(rules.expressions, place).apply(scores, rules, place);
    return 1;
  }
  float unit = 1;
  TileFlags flags[kColumns / kStrip];
  TileFlags any = 0;
  scores.template for_each_part<kStrip>([&](Fragment<kStrip>& part, int number) {
    const detail::GatheredStrip strip(rules, place, number);
    unit = detail::modify_scores<typename V::Element>(part, rules, strip.place(), [](auto...) {});
    any |= flags[number] = strip.place().flags;
  });
  if ((any & (kBoundary | kPartial | kUnkept)) == 0) return unit;
  scores.template for_each_part<kStrip>([&](Fragment<kStrip>& part, int number) {
    Place<kTransposed> own = place.of_strip(number);
    own.flags = flags[number];
    detail::hide_scores(part, rules.mask, own);
    if constexpr (Generated::kHasKeep) detail::hide_unkept(part, rules.expressions, own);
  });
  return unit;
}

/// Serves the backward pass. The strips that the layout hides cost nothing here.
template <typename V, bool kThroughRules = true, int kColumns, bool kTransposed, typename RowStatistics, typename Draws,
          typename Wait>
  requires(V::kGathers)
HEDDLE_DEVICE void differentiate_scores(Fragment<kColumns>& scores, Fragment<kColumns>& gradients,
                                        const ForwardParams& params, const Place<kTransposed>& place,
                                        const RowStatistics& lse_delta, const Draws& draws, Wait wait_for_gradients,
                                        bool sums_tables = false) {
  using Dense = Variant<typename V::Element, V::kHeadDim, V::kDropout, ScoreKind::kModified, false>;
  const uint32_t hidden = hidden_strips<V, kColumns>(place);
  // A slope holds the scores beside P and dS, for which only a narrow fragment leaves registers.
  if constexpr (Generated::kHasBlockGates && (!Generated::kHasSlope || kColumns <= 2 * kStrip)) {
    const auto gates = BlockGates<kColumns, kTransposed>::of(params.scores.expressions, place);
    scale_scores(scores, params.scores.scale);
    const Fragment<kColumns> inputs = scores;
    gates.apply(scores, params.scores, place);
    hide_strips(scores, hidden);
    recover_probabilities(scores, lse_delta, lse_delta.any_shift(), 1);
    wait_for_gradients();
    center_gradients(gradients, lse_delta, draws, params.dropout.keep_scale);
    gradients.for_each([&](float& gradient, int group, int half, int odd) { gradient *= scores.at(group, half, odd); });
    return gates.differentiate(inputs, gradients, params.scores.expressions, place, sums_tables);
  }
  wait_for_gradients();
  scores.template for_each_part<kStrip>([&](Fragment<kStrip>& part, int number) {
    const int first = number * kStrip / 8;
    Fragment<kStrip> of_part{};
    if ((hidden & (1U << number)) != 0) {
      part = of_part;
    } else {
      of_part.for_each(
          [&](float& value, int group, int half, int odd) { value = gradients.at(first + group, half, odd); });
      const detail::GatheredStrip strip(params.scores, place, number);
      differentiate_scores<Dense, kThroughRules>(
          part, of_part, params, strip.place(), detail::FromGroup<RowStatistics>{lse_delta, first},
          detail::FromGroup<Draws>{draws, first}, [] {}, sums_tables);
    }
    of_part.for_each(
        [&](float value, int group, int half, int odd) { gradients.at(first + group, half, odd) = value; });
  });
}

}  // namespace heddle::cuda::attention
