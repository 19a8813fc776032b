#pragma once

// All backward kernels share this arithmetic. It recomputes P from the scores S and the log-sum-exp (LSE), and turns dP
// = dO V^T into dS = P (dP - delta), as in FlashAttention (Dao et al., 2022).

#include <heddle/cuda/attention/common/scores.cuh>
#include <heddle/cuda/attention/common/softmax.cuh>
#include <heddle/cuda/attention/expressions/table_gradients.cuh>

#include <concepts>

namespace heddle::cuda::attention {

/// The LSE and delta of 16 queries. P = exp2((score - shift) log2(e) - lse_log2).
struct LseDelta {
  static constexpr int kRows = kStrip;

  float lse_log2[kRows];  ///< in base 2; +inf where a query sees nothing or does not exist, which makes P zero
  float delta[kRows];     ///< dO . O, less the gradient of the LSE
  float shift[kRows];     ///< the row's largest score if that is huge, else 0
};

/// Derives one row's `lse_log2` and `shift` from what the forward pass has saved.
struct Normalizer {
  float lse_log2 = kInfinity;
  float shift = 0;

  template <typename T>
  HEDDLE_DEVICE static Normalizer of(float row_max, float log_sum) {
    // In float32, any maximum would cost the sum beside it some of its digits.
    const bool huge = sizeof(T) == 4 || fabsf(row_max) > kHugeScore;
    return {log_sum == -kInfinity ? kInfinity : ((huge ? 0 : row_max) + log_sum) * kLog2E, huge ? row_max : 0};
  }
};

/// One row of an LseDelta.
struct RowLseDelta : Normalizer {
  float delta = 0;
};

HEDDLE_HOST_DEVICE int64_t count_lse_delta_floats(const Geometry& geometry) {
  return int64_t{geometry.heads} * geometry.padded_rows() / LseDelta::kRows *
         static_cast<int64_t>(sizeof(LseDelta) / sizeof(float));
}

/// Returns the words after the LSE and delta, in which a kernel's blocks tell each other how far they are.
HEDDLE_DEVICE uint32_t* progress_counters(const BackwardParams& params) {
  return reinterpret_cast<uint32_t*>(params.lse_delta + count_lse_delta_floats(params.geometry));
}

/// Returns the index, in backward's per-query buffers, of the strip that holds a query.
HEDDLE_DEVICE int64_t row_strip(const Geometry& geometry, const Sequence& sequence, int head, int query) {
  return ((int64_t{head} * geometry.padded_rows()) + sequence.padded_offset + query) / kStrip;
}

HEDDLE_DEVICE LseDelta* lse_delta_of(const BackwardParams& params, const Sequence& sequence, int head, int query) {
  return reinterpret_cast<LseDelta*>(params.lse_delta) + row_strip(params.geometry, sequence, head, query);
}

/// The LSE and delta in registers, for a fragment whose rows are queries.
class LseDeltaByRow {
 public:
  HEDDLE_DEVICE explicit LseDeltaByRow(const LseDelta& lse_delta) {
    const Lane lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lane.row(half);
      lse_log2_[half] = lse_delta.lse_log2[row];
      delta_[half] = lse_delta.delta[row];
      shift_[half] = lse_delta.shift[row];
    }
  }

  /// Takes the n-th row from lane n.
  HEDDLE_DEVICE explicit LseDeltaByRow(const RowLseDelta& own) {
    const Lane lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lse_log2_[half] = __shfl_sync(kAllLanes, own.lse_log2, lane.row(half));
      delta_[half] = __shfl_sync(kAllLanes, own.delta, lane.row(half));
      shift_[half] = __shfl_sync(kAllLanes, own.shift, lane.row(half));
    }
  }

  /// Takes each row's LSE from `normalizer_of(row)`, and leaves its delta zero.
  template <std::invocable<int> NormalizerOf>
  HEDDLE_DEVICE explicit LseDeltaByRow(NormalizerOf normalizer_of) : delta_{} {
    const Lane lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Normalizer normalizer = normalizer_of(lane.row(half));
      lse_log2_[half] = normalizer.lse_log2;
      shift_[half] = normalizer.shift;
    }
  }

  [[nodiscard]] HEDDLE_DEVICE float2 lse_log2(int /*group*/, int half) const {
    return {lse_log2_[half], lse_log2_[half]};
  }
  [[nodiscard]] HEDDLE_DEVICE float2 delta(int /*group*/, int half) const { return {delta_[half], delta_[half]}; }
  [[nodiscard]] HEDDLE_DEVICE float2 shift(int /*group*/, int half) const { return {shift_[half], shift_[half]}; }
  [[nodiscard]] HEDDLE_DEVICE bool any_shift() const { return __any_sync(kAllLanes, shift_[0] != 0 || shift_[1] != 0); }

 private:
  float lse_log2_[2];
  float delta_[2];
  float shift_[2];
};

/// The LSE and delta, read from shared memory as they are needed, for a fragment whose columns are queries.
template <int kQueries>
struct LseDeltaByColumn {
  const LseDelta* strips;
  Lane lane{};
  uint64_t shift_bits = 0;

  HEDDLE_DEVICE explicit LseDeltaByColumn(const LseDelta* lse_delta) : strips(lse_delta) {
#pragma unroll
    for (int first = 0; first < kQueries / kStrip; first += 4) {
      shift_bits |= reinterpret_cast<const uint64_t*>(
          strips[first + (lane.index / 8 % smaller(kQueries / kStrip, 4))].shift)[lane.index % 8];
    }
  }

  [[nodiscard]] HEDDLE_DEVICE float2 lse_log2(int group, int /*half*/) const {
    return pair(strips[group / 2].lse_log2, group);
  }
  [[nodiscard]] HEDDLE_DEVICE float2 delta(int group, int /*half*/) const {
    return pair(strips[group / 2].delta, group);
  }
  [[nodiscard]] HEDDLE_DEVICE float2 shift(int group, int /*half*/) const {
    return pair(strips[group / 2].shift, group);
  }

  [[nodiscard]] HEDDLE_DEVICE bool any_shift() const { return __any_sync(kAllLanes, shift_bits != 0); }

  [[nodiscard]] HEDDLE_DEVICE float2 pair(const float* values, int group) const {
    return *reinterpret_cast<const float2*>(values + lane.column(group % 2, 0));
  }
};

/// Turns scores, still to be multiplied by `scale`, into the probabilities of the forward pass.
template <int kColumns, typename RowStatistics>
HEDDLE_DEVICE void recover_probabilities(Fragment<kColumns>& scores, const RowStatistics& lse_delta, bool any_shift,
                                         float scale) {
  if (any_shift) {
    scores.for_each([&](float& score, int group, int half, int odd) {
      if (group == 8 && half + odd == 0) __syncwarp();  // Registers have no room for all of the shifts at once.
      const float2 shifts = lse_delta.shift(group, half);
      const float shift = odd == 1 ? shifts.y : shifts.x;
      // At this size, one unit in the last place above the maximum would overflow.
      score = fminf(__fmul_rn(score, scale) - shift, shift != 0 ? 0 : kInfinity);
    });
    scale = 1;
  }
  for_each_pair<kColumns>([&](int group, int half) {
    const float2 lse_log2 = lse_delta.lse_log2(group, half);
    scores.at(group, half, 0) = fast_exp2(fmaf(scores.at(group, half, 0), scale * kLog2E, -lse_log2.x));
    scores.at(group, half, 1) = fast_exp2(fmaf(scores.at(group, half, 1), scale * kLog2E, -lse_log2.y));
  });
}

/// Takes dP back through dropout and subtracts delta.
template <int kColumns, typename RowStatistics, typename Draws>
HEDDLE_DEVICE void center_gradients(Fragment<kColumns>& gradients, const RowStatistics& lse_delta, const Draws& draws,
                                    float keep_scale) {
  for_each_pair<kColumns>([&](int group, int half) {
    const float2 delta = lse_delta.delta(group, half);
    const float2 factor = draws.factors(group, half, keep_scale);
    gradients.at(group, half, 0) = (gradients.at(group, half, 0) * factor.x) - delta.x;
    gradients.at(group, half, 1) = (gradients.at(group, half, 1) * factor.y) - delta.y;
  });
}

/// Takes `gradients` back through `score` and the soft cap, and on the way gives the tables theirs if the warp
/// `sums_tables`. `inputs` starts as Q K^T.
template <typename T, int kColumns>
HEDDLE_DEVICE void differentiate_expression(Fragment<kColumns>& inputs, Fragment<kColumns>& gradients,
                                            const ScoreRules& rules, const Place<true>& place, bool sums_tables) {
  scale_and_cap<T>(inputs, rules, [](auto...) {});
  if (sums_tables) add_table_gradients(inputs, gradients, rules.expressions, place);
  for_each_point(gradients, rules.expressions, place,
                 [&](const Point& at, float& gradient, int group, int half, int odd) {
                   gradient = Generated::gradient(at, inputs.at(group, half, odd), gradient);
                 });
  if (!Generated::kHasOtherRules || rules.softcap == 0) return;
  gradients.for_each([&](float& gradient, int group, int half, int odd) {
    const float ratio = __fdividef(inputs.at(group, half, odd), rules.softcap);
    gradient *= 1 - (ratio * ratio);
  });
}

/// Turns `scores` into P, and `gradients` from dP into dS, the gradient of the scaled Q K^T. `wait_for_gradients()` is
/// called as late as possible, so that the dP GEMM can still be running. Without `kThroughRules`, dS stays the gradient
/// of the final scores. Where several warps compute the same scores, only one `sums_tables`.
template <typename Variant, bool kThroughRules = true, int kColumns, bool kTransposed, typename RowStatistics,
          typename Draws, typename Wait>
HEDDLE_DEVICE void differentiate_scores(Fragment<kColumns>& scores, Fragment<kColumns>& gradients,
                                        const ForwardParams& params, const Place<kTransposed>& place,
                                        const RowStatistics& lse_delta, const Draws& draws, Wait wait_for_gradients,
                                        bool sums_tables = false) {
  // Slopes are usually applied as they are found, which takes no registers. But tables need dS from before them.
  constexpr bool kDefersSlopes = Generated::kSumsTables && kTransposed;
  [[maybe_unused]] Fragment<kColumns> products;
  if constexpr (kDefersSlopes) products = scores;
  const bool any_shift = lse_delta.any_shift();
  constexpr bool kHasSlopes = Variant::kModifiesScores && !Variant::kHasBiasAlone;
  if constexpr (kHasSlopes) {
    wait_for_gradients();
    center_gradients(gradients, lse_delta, draws, params.dropout.keep_scale);
  }
  const float scale =
      apply_rules<Variant>(scores, params.scores, place, [&](float slope, int group, int half, int odd) {
        if constexpr (kThroughRules && !kDefersSlopes) gradients.at(group, half, odd) *= slope;
      });
  hide_strips(scores, hidden_strips<Variant, kColumns>(place));
  recover_probabilities(scores, lse_delta, any_shift, scale);
  if constexpr (!kHasSlopes) {
    wait_for_gradients();
    center_gradients(gradients, lse_delta, draws, params.dropout.keep_scale);
  }
  gradients.for_each([&](float& gradient, int group, int half, int odd) {
    const float probability = scores.at(group, half, odd);
    // The slope of a hidden score may be NaN.
    gradient = Generated::kHasSlope && !kDefersSlopes && probability == 0 ? 0 : gradient * probability;
  });
  if constexpr (kDefersSlopes) {
    differentiate_expression<typename Variant::Element>(products, gradients, params.scores, place, sums_tables);
  }
}

/// Does what `differentiate_scores` does for plain scores with dropout, and also drops P. Each of dropout's decisions
/// is then used once, and holds no register until P is rounded.
template <typename Variant, int kColumns, bool kTransposed, typename RowStatistics, typename Draws, typename Wait>
HEDDLE_DEVICE void differentiate_and_drop(Fragment<kColumns>& scores, Fragment<kColumns>& gradients,
                                          const ForwardParams& params, const Place<kTransposed>& place,
                                          const RowStatistics& lse_delta, const Draws& draws, Wait wait_for_gradients) {
  static_assert(!Variant::kModifiesScores && !Variant::kGathers);
  const bool any_shift = lse_delta.any_shift();
  const float scale = apply_rules<Variant>(scores, params.scores, place, [](auto...) {});
  recover_probabilities(scores, lse_delta, any_shift, scale);
  wait_for_gradients();
  for_each_pair<kColumns>([&](int group, int half) {
    const float2 all{scores.at(group, half, 0), scores.at(group, half, 1)};
    const float2 kept = draws.select(group, half, all);
    const float2 delta = lse_delta.delta(group, half);
    const float2 factor = draws.factors(group, half, params.dropout.keep_scale);
    gradients.at(group, half, 0) = all.x * fmaf(gradients.at(group, half, 0), factor.x, -delta.x);
    gradients.at(group, half, 1) = all.y * fmaf(gradients.at(group, half, 1), factor.y, -delta.y);
    scores.at(group, half, 0) = kept.x;
    scores.at(group, half, 1) = kept.y;
  });
}

}  // namespace heddle::cuda::attention
