#pragma once

// A warp computes and masks whole rows of scores here.

#include <heddle/cuda/attention/sm80/few_keys/steps.cuh>

namespace heddle::cuda::attention::sm80::few_keys {

/// Hides the keys from `end` on. Strips before it cost nothing.
template <int kWidth>
HEDDLE_DEVICE void hide_from(Fragment<kWidth>& scores, int end) {
  const int own_end = end - Lane().column(0, 0);
#pragma unroll
  for (int strip = (kWidth / kStrip) - 1; strip >= 0; --strip) {
    if ((strip + 1) * kStrip <= end) return;
    scores.for_each([&](float& score, int group, int, int odd) {
      if (group / 2 == strip && (8 * group) + odd >= own_end) score = -kInfinity;
    });
  }
}

/// Computes the scores of the warp's queries under all rules. It may leave out the scale, which it then returns.
template <typename V, int kWidth, typename QueryTile, typename KeyTile>
HEDDLE_DEVICE float score(Fragment<kWidth> (&scores)[1], const QueryTile& queries, const KeyTile& keys,
                          const ScoreRules& rules, const Step<V>& step, const StepState& state) {
  using T = typename V::Element;
  WarpGemm<T>().accumulate_nt(scores, queries, first_row(), keys.template rows_from<kWidth>(0));
  float unit = rules.scale;
  if (rules.has_built_in_rules())
    unit = attention::detail::modify_scores<T>(scores[0], rules, step.place(state.flags), [](auto...) {});
  if ((state.flags & kBoundary) != 0) attention::detail::hide_scores(scores[0], rules.mask, step.place(kBoundary));
  if ((state.flags & kPartial) != 0) state.mask_bits.hide(scores[0]);
  hide_from(scores[0], state.keys);
  return unit;
}

}  // namespace heddle::cuda::attention::sm80::few_keys
