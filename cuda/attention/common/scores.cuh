#pragma once

// Functions that modify and mask a fragment of scores between the Q K^T GEMM and the softmax, in forward and
// backward alike.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/attention/expressions/shared_terms.cuh>
#include <heddle/cuda/dropout/fragment.cuh>
#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda::attention {

/// A Place says where a warp's fragment lies in the score matrix. A transposed fragment has keys for rows.
template <bool kTransposed>
struct Place {
  const Sequence& sequence;
  int head;
  int query;  ///< the query at the fragment's corner
  int key;
  TileFlags flags;
  const Strip* strips = nullptr;         ///< where a gathered fragment's columns lie, in place of the corner's
  const uint32_t* bias_pairs = nullptr;  ///< the bias that a Prefetch has read
  const void* terms = nullptr;           ///< its SharedTerms
  Lane lane{};

  [[nodiscard]] HEDDLE_DEVICE int row() const { return kTransposed ? key : query; }
  [[nodiscard]] HEDDLE_DEVICE int column() const { return kTransposed ? query : key; }

  /// Returns the place of one of a gathered fragment's strips.
  [[nodiscard]] HEDDLE_DEVICE Place of_strip(int number) const {
    const int position = strips[number].position();
    return {sequence, head, kTransposed ? position : query, kTransposed ? key : position, flags};
  }

  [[nodiscard]] HEDDLE_DEVICE int query_of(int group, int half, int odd) const {
    return query + (kTransposed ? lane.column(group, odd) : lane.row(half));
  }
  [[nodiscard]] HEDDLE_DEVICE int key_of(int group, int half, int odd) const {
    return key + (kTransposed ? lane.row(half) : lane.column(group, odd));
  }
};

/// Calls `visit(point, value, group, half, odd)` for each of a lane's elements.
template <int kColumns, bool kTransposed, typename Visit>
HEDDLE_DEVICE void for_each_point(Fragment<kColumns>& values, const Expressions& tables,
                                  const Place<kTransposed>& place, Visit visit) {
  const Point first = Point::of(tables, place.sequence, place.head, place.query_of(0, 0, 0), place.key_of(0, 0, 0));
  values.for_each([&](float& value, int group, int half, int odd) {
    const int down = 8 * half;
    const int across = (8 * group) + odd;
    const Point at = kTransposed ? first.moved(across, down) : first.moved(down, across);
    const auto* const terms = static_cast<const SharedTerms<kColumns, kTransposed>*>(place.terms);
    visit(terms != nullptr ? terms->added_to(at, group, half, odd) : at, value, group, half, odd);
  });
}

HEDDLE_DEVICE dropout::Stream dropout_stream(const ForwardParams& params, const Sequence& sequence, int head) {
  if (params.dropout.seed == nullptr) return {};
  return dropout::Stream::of(*params.dropout.seed, params.dropout.corner, sequence.index, params.geometry.heads, head);
}

template <typename Variant, int kColumns, bool kTransposed>
HEDDLE_DEVICE auto draw_dropout(const dropout::Stream& stream, const Dropout& rule, const Place<kTransposed>& place) {
  return dropout::Draws<Variant::kDropout, kColumns, kTransposed>(stream, rule.threshold, place.row(), [&](int strip) {
    return Variant::kGathers ? place.strips[strip].position() : place.column() + (strip * kStrip);
  });
}

/// Each multiplication is rounded on its own, never fused, so that forward and backward get the same bits.
template <int kColumns>
HEDDLE_DEVICE void scale_scores(Fragment<kColumns>& scores, float scale) {
  scores.for_each([&](float& score, int, int, int) { score = __fmul_rn(score, scale); });
}

/// Applies the scale and the soft cap, but for the factor `deferred_unit`. Calls `on_slope(slope, group, half, odd)`
/// with the cap's derivative, if there is a cap.
template <typename T, int kColumns, typename OnSlope>
HEDDLE_DEVICE void scale_and_cap(Fragment<kColumns>& scores, const ScoreRules& rules, OnSlope on_slope) {
  if constexpr (!Generated::kHasOtherRules) return scale_scores(scores, rules.scale);
  if (rules.softcap != 0) {
    const float inner_scale = __fdividef(rules.scale, rules.softcap);
    scores.for_each([&](float& score, int group, int half, int odd) {
      score = sizeof(T) == 4 ? tanhf(score * inner_scale) : fast_tanh(score * inner_scale);
      on_slope(1 - (score * score), group, half, odd);
    });
  }
  if (rules.deferred_unit != rules.unit()) scale_scores(scores, rules.unit());
}

namespace detail {

template <typename Bias, int kColumns, bool kTransposed>
HEDDLE_DEVICE void add_bias_entries(Fragment<kColumns>& scores, float unit, const HeadsView& bias,
                                    const Place<kTransposed>& place) {
  // Positions past the end read the last entry. That spreads an axis of size 1; otherwise they are hidden or unused.
  const auto entry = [&](int half) {
    return bias.row<const Bias>(place.sequence.index, place.head, smaller(place.query_of(0, half, 0), bias.rows - 1)) +
           (smaller(place.key_of(0, half, 0), bias.columns - 1) * bias.column_stride);
  };
  const Bias* const lines[2] = {entry(0), entry(1)};
  const int last =
      larger(kTransposed ? bias.rows - 1 - place.query_of(0, 0, 0) : bias.columns - 1 - place.key_of(0, 0, 0), 0);
  const auto stride = static_cast<int>(kTransposed ? bias.row_stride : bias.column_stride);
  scores.for_each([&](float& score, int group, int half, int odd) {
    const int offset = smaller((8 * group) + odd, last) * stride;
    score = fmaf(score, unit, static_cast<float>(__ldg(lines[half] + offset)));
  });
}

/// Returns whether a fragment has a 16-bit bias whose rows can be read in pairs, and lies inside it.
template <int kColumns, bool kTransposed>
HEDDLE_DEVICE bool has_bias_pairs(const ScoreRules& rules, const Place<kTransposed>& place) {
  const HeadsView& bias = rules.bias;
  return (place.flags & kBiased) != 0 && rules.bias_has_pairs &&
         (bias.rows == 1 || place.query + (kTransposed ? kColumns : kFragmentRows) <= bias.rows) &&
         place.key + (kTransposed ? kFragmentRows : kColumns) <= bias.columns;
}

template <int kColumns, bool kTransposed>
HEDDLE_DEVICE PackedFragment<kColumns> read_bias_pairs(const HeadsView& bias, const Place<kTransposed>& place) {
  constexpr int kAcross = (kTransposed ? kFragmentRows : kColumns) / 8;
  const uint16_t* line = bias.row<uint16_t>(place.sequence.index, place.head, place.query + place.lane.row(0)) +
                         place.key + place.lane.column(0, 0);
  PackedFragment<kColumns> pairs;
#pragma unroll
  for (int down = 0; down < kColumns / 4 / kAcross; ++down, line += 8 * bias.row_stride) {
#pragma unroll
    for (int across = 0; across < kAcross; ++across) {
      (kTransposed ? pairs.at(down, across) : pairs.at(across, down)) =
          __ldg(reinterpret_cast<const uint32_t*>(line + (8 * across)));
    }
  }
  return pairs;
}

template <typename Bias, int kColumns, bool kTransposed>
HEDDLE_DEVICE void add_bias_pairs(Fragment<kColumns>& scores, float unit, const HeadsView& bias,
                                  const Place<kTransposed>& place) {
  PackedFragment<kColumns> pairs = place.bias_pairs != nullptr
                                       ? *reinterpret_cast<const PackedFragment<kColumns>*>(place.bias_pairs)
                                       : read_bias_pairs<kColumns>(bias, place);
  for_each_pair<kColumns>([&](int group, int half) {
    const float2 values =
        unpack_pair<Bias>(kTransposed ? transpose_pairs(pairs.at(group, half)) : pairs.at(group, half));
    scores.at(group, half, 0) = fmaf(scores.at(group, half, 0), unit, values.x);
    scores.at(group, half, 1) = fmaf(scores.at(group, half, 1), unit, values.y);
  });
}

/// Bit g says whether the band shows a lane's element (g, half, odd).
template <bool kTransposed>
HEDDLE_DEVICE uint32_t band_bits(const Place<kTransposed>& place, int half, int odd) {
  const int query = place.query_of(0, half, odd);
  const int key = place.key_of(0, half, odd);
  const Range seen =
      kTransposed ? place.sequence.queries_seeing({key, key + 1}) : place.sequence.keys_seen_by({query, query + 1});
  const auto groups_before = [&](int column) {
    return (1U << clamped((column - (kTransposed ? query : key) + 7) >> 3, 0, 31)) - 1;
  };
  return groups_before(seen.end) & ~groups_before(seen.begin);
}

/// Bit g says whether the mask shows a lane's element (g, half, odd).
template <int kColumns, bool kTransposed>
HEDDLE_DEVICE uint32_t mask_bits(const MaskSummary& mask, const Place<kTransposed>& place, int half, int odd) {
  const int query = place.query_of(0, half, odd);
  const int key = place.key_of(0, half, odd);
  uint32_t bits = 0;
#pragma unroll
  for (int column = 0; column < kColumns; column += kMaskTile) {
    const MaskTile& tile = mask.at(place.sequence.index, place.head, place.query + (kTransposed ? column : 0),
                                   place.key + (kTransposed ? 0 : column));
    const uint64_t word = __ldg(&tile.visible[query & 7][key & 7]);
    // A word is an 8 x 8 matrix of bits. The multiplication gathers one of its columns in the top byte.
    const uint64_t line = kTransposed ? ((word >> ((key >> 3) & 7)) & 0x0101010101010101) * 0x0102040810204080 >> 56
                                      : (word >> (query & 56)) & 0xFF;
    bits |= static_cast<uint32_t>(line) << (column / 8);
  }
  return kColumns < kMaskTile ? bits >> (place.column() % kMaskTile / 8) : bits;
}

/// Multiplies the scores of a biased tile by `unit`, and adds the bias. Returns the factor that the scores still lack.
template <typename T, int kColumns, bool kTransposed>
HEDDLE_DEVICE float add_bias(Fragment<kColumns>& scores, float unit, const ScoreRules& rules,
                             const Place<kTransposed>& place) {
  if ((place.flags & kBiased) == 0) return unit;
  const HeadsView& bias = rules.bias;
  if (sizeof(T) == 4 || rules.bias_is_float32) {
    add_bias_entries<float>(scores, unit, bias, place);
  } else if constexpr (sizeof(T) == 2) {
    has_bias_pairs<kColumns>(rules, place) ? add_bias_pairs<T>(scores, unit, bias, place)
                                           : add_bias_entries<T>(scores, unit, bias, place);
  }
  return 1;
}

template <int kColumns, bool kTransposed>
HEDDLE_DEVICE void add_alibi(Fragment<kColumns>& scores, const ScoreRules& rules, const Place<kTransposed>& place) {
  const float slope = __fdividef(rules.alibi_slopes[place.head], rules.deferred_unit);
  const auto corner = static_cast<float>(place.query_of(0, 0, 0) + place.sequence.shift - place.key_of(0, 0, 0));
  scores.for_each([&](float& score, int group, int half, int odd) {
    const auto down = static_cast<float>((8 * half) - (8 * group) - odd);
    score = fmaf(-slope, fabsf(kTransposed ? corner - down : corner + down), score);
  });
}

/// Applies the scale, soft cap, `score`, ALiBi and bias, but for a factor, which it returns.
template <typename T, int kColumns, bool kTransposed, typename OnSlope>
HEDDLE_DEVICE float modify_scores(Fragment<kColumns>& scores, const ScoreRules& rules, const Place<kTransposed>& place,
                                  OnSlope on_slope) {
  scale_and_cap<T>(scores, rules, on_slope);
  if constexpr (Generated::kHasScore) {
    for_each_point(scores, rules.expressions, place, [&](const Point& at, float& score, int group, int half, int odd) {
      if constexpr (Generated::kHasSlope) on_slope(Generated::gradient(at, score, 1), group, half, odd);
      score = Generated::score(at, score);
    });
  }
  const float unit = Generated::kHasScore ? 1 : rules.deferred_unit;
  if constexpr (!Generated::kHasOtherRules) return unit;
  if (rules.alibi_slopes != nullptr) add_alibi(scores, rules, place);
  return add_bias<T>(scores, unit, rules, place);
}

/// Sets the scores that the band or the mask hides to -inf. Tiles that hide none pay one branch.
template <int kColumns, bool kTransposed>
HEDDLE_DEVICE void hide_scores(Fragment<kColumns>& scores, const MaskSummary& mask, const Place<kTransposed>& place) {
  if ((place.flags & (kBoundary | kPartial)) == 0) return;
  uint32_t shown[2][2] = {{~0U, ~0U}, {~0U, ~0U}};
  if ((place.flags & kBoundary) != 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) shown[i / 2][i % 2] = band_bits(place, i / 2, i % 2);
  }
  if ((place.flags & kPartial) != 0) {
#pragma unroll
    for (int i = 0; i < 4; ++i) shown[i / 2][i % 2] &= mask_bits<kColumns>(mask, place, i / 2, i % 2);
  }
  scores.for_each([&](float& score, int group, int half, int odd) {
    if ((shown[half][odd] & (1U << group)) == 0) score = -kInfinity;
  });
}

/// Hides the scores that the `keep` expression rejects.
template <int kColumns, bool kTransposed>
HEDDLE_DEVICE void hide_unkept(Fragment<kColumns>& scores, const Expressions& tables, const Place<kTransposed>& place) {
  if ((place.flags & kUnkept) == 0) return;
  for_each_point(scores, tables, place, [](const Point& at, float& score, int, int, int) {
    if (!Generated::keep(at)) score = -kInfinity;
  });
}

}  // namespace detail

/// While a fragment's GEMM runs, a Prefetch computes its shared terms and, in variants with registers for it, starts
/// to read its bias.
template <typename Variant, int kColumns, bool kTransposed>
class Prefetch {
 public:
  HEDDLE_DEVICE Prefetch(const ScoreRules& rules, const Place<kTransposed>& place)
      : terms_(Point::of(rules.expressions, place.sequence, place.head, place.query, place.key), place.lane) {
    if (kReadsBias && detail::has_bias_pairs<kColumns>(rules, place))
      pairs_ = detail::read_bias_pairs<kColumns>(rules.bias, place);
  }

  /// Returns the same place, with the prefetched bias and shared terms.
  [[nodiscard]] HEDDLE_DEVICE Place<kTransposed> added_to(Place<kTransposed> place) const {
    if constexpr (kReadsBias) place.bias_pairs = pairs_.pairs;
    if constexpr (Generated::kHasScore) place.terms = &terms_;
    return place;
  }

 private:
  static constexpr bool kReadsBias = Variant::kModifiesScores && Variant::kHeadDim == 64 && Generated::kHasOtherRules;

  SharedTerms<kColumns, kTransposed> terms_;
  PackedFragment<kColumns> pairs_{};
};

/// Bit n says whether the layout hides a fragment's n-th 16 columns. A warp's rows agree on that.
template <typename Variant, int kColumns, bool kTransposed>
HEDDLE_DEVICE uint32_t hidden_strips(const Place<kTransposed>& place) {
  if constexpr (!Variant::kGathers) return 0;
  return __ballot_sync(kAllLanes, !place.strips[Lane().index % (kColumns / kStrip)].is_seen_from(place.row()));
}

/// Applies all rules to Q K^T except the layout. It may also leave out a positive scale, which it returns for the
/// softmax to apply for free. Calls `on_slope(slope, group, half, odd)` with the derivatives of the soft cap and of
/// `score`.
template <typename Variant, int kColumns, bool kTransposed, typename OnSlope>
HEDDLE_DEVICE float apply_rules(Fragment<kColumns>& scores, const ScoreRules& rules, const Place<kTransposed>& place,
                                OnSlope on_slope) {
  using T = typename Variant::Element;
  if constexpr (Variant::kGathers) {
    const bool modifies = rules.has_built_in_rules();
    if (modifies) scale_scores(scores, rules.scale);
    if ((place.flags & (kBiased | kBoundary | kPartial)) != 0) {
      scores.template for_each_part<kStrip>([&](Fragment<kStrip>& part, int strip) {
        const Place<kTransposed> own = place.of_strip(strip);
        detail::add_bias<T>(part, 1, rules, own);
        detail::hide_scores(part, rules.mask, own);
      });
    }
    return modifies ? 1 : rules.scale;
  } else {
    float unit = rules.scale;
    if constexpr (Variant::kHasBiasAlone) {
      unit = detail::add_bias<T>(scores, unit, rules, place);
    } else if constexpr (Variant::kModifiesScores) {
      unit = detail::modify_scores<T>(scores, rules, place, on_slope);
    }
    if constexpr (Variant::kIsSloped) detail::add_alibi(scores, rules, place);
    detail::hide_scores(scores, rules.mask, place);
    if constexpr (Generated::kHasKeep) detail::hide_unkept(scores, rules.expressions, place);
    return Variant::kModifiesScores && Variant::kChannelsFirst ? 1 : unit;
  }
}

}  // namespace heddle::cuda::attention
