#pragma once

// A warp's whole rows of scores. With so few warps to a processor, whatever the rules read is read ahead.

#include <heddle/cuda/attention/sm80/few_keys/steps.cuh>

namespace heddle::cuda::attention::sm80::few_keys {

/// A lane's bits of the mask, which arrive while the product runs.
template <typename V>
class Holes {
 public:
  HEDDLE_DEVICE Holes(const Step<V>& step, const Course& course) {
    if ((course.flags & kHoles) == 0) return;
    const Lane lane;
#pragma unroll
    for (int i = 0; i < 2 * V::kMaskTiles; ++i) {
      const uint64_t& word = step.mask_tiles[i / 2]->visible[lane.row(0)][lane.column(0, i % 2)];
      shown_[i / 2][i % 2] = __ldg(reinterpret_cast<const uint16_t*>(&word) + (first_row() / kStrip));
    }
  }

  HEDDLE_DEVICE void hide(Fragment<V::kKeys>& scores, const Course& course) const {
    if ((course.flags & kHoles) == 0) return;
    scores.for_each([&](float& score, int group, int half, int odd) {
      if ((shown_[group / 8][odd] & (1U << ((8 * half) + (group % 8)))) == 0) score = -kInfinity;
    });
  }

 private:
  uint32_t shown_[V::kMaskTiles][2] = {};
};

/// Hides the keys from `end` on. Strips before it cost nothing.
template <int kKeys>
HEDDLE_DEVICE void hide_from(Fragment<kKeys>& scores, int end) {
  const int own_end = end - Lane().column(0, 0);
#pragma unroll
  for (int strip = (kKeys / kStrip) - 1; strip >= 0; --strip) {
    if ((strip + 1) * kStrip <= end) return;
    scores.for_each([&](float& score, int group, int, int odd) {
      if (group / 2 == strip && (8 * group) + odd >= own_end) score = -kInfinity;
    });
  }
}

/// Computes the scores of the warp's queries under all rules, but perhaps the scale, which it then returns.
template <typename V, typename QueryTile, typename KeyTile>
HEDDLE_DEVICE float score(Fragment<V::kKeys> (&scores)[1], const QueryTile& queries, const KeyTile& keys,
                          const ScoreRules& rules, const Step<V>& step, const Course& course) {
  using T = typename V::Element;
  const Holes<V> holes(step, course);
  Products<T>().dot_rows(scores, queries, first_row(), keys);
  const bool modifies = rules.modifies_scores();
  if (modifies) attention::detail::modify_scores<T>(scores[0], rules, step.place(course.flags), [](auto...) {});
  if ((course.flags & kEdge) != 0) attention::detail::hide_scores(scores[0], rules.mask, step.place(kEdge));
  holes.hide(scores[0], course);
  hide_from(scores[0], course.keys);
  return modifies ? 1 : rules.scale;
}

}  // namespace heddle::cuda::attention::sm80::few_keys
