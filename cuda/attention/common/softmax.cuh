#pragma once

// The online softmax (Milakov and Gimelshein, 2018) as FlashAttention-2 uses it (Dao, 2023), with conditional rescaling
// as in FlashAttention-4 (Zadouri et al., 2026).

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/ptx/warp/fragment.cuh>

namespace heddle::cuda::attention {

/// exp(scale * s - max) is normally one FMA and one exp2, whose rounding error grows with |max|. Rows beyond this
/// subtract their maximum first, which is exact.
inline constexpr float kHugeScore = 512;

/// Sets the n-th 16 columns to -inf for each bit n of `hidden`.
template <int kColumns>
HEDDLE_DEVICE void hide_strips(Fragment<kColumns>& scores, uint32_t hidden) {
  if (hidden == 0) return;
  scores.for_each([&](float& score, int group, int, int) {
    if ((hidden & (1U << (group / 2))) != 0) score = -kInfinity;
  });
}

/// The softmax of a lane's two rows, over tiles of keys that come one after another.
///
/// P is not normalized until the end, and is relative to a running maximum that may lag the row's largest score. After
/// the first tile that maximum rarely has to rise. A tile that leaves it alone needs no search for a maximum, no
/// exchange between lanes and no rescaling of the output.
class OnlineSoftmax {
 public:
  /// Turns scores, still to be multiplied by the positive `scale`, into P. It rescales the `output` accumulator only if
  /// the running maximum has to rise. `hidden` is as in `hide_strips`.
  template <typename T, int kColumns, int kChannels>
  HEDDLE_DEVICE PackedFragment<kColumns> exponentiate(Fragment<kColumns>& scores, float scale, uint32_t hidden,
                                                      Fragment<kChannels>& output) {
    PackedFragment<kColumns> probabilities;
    if (max_is_stable_ && try_without_rescaling<T>(scores, scale, hidden, probabilities)) return probabilities;
    exponentiate_with_new_max(scores, {scale, scale}, hidden);
    rescale(output);
    return pack<T>(scores);
  }

  /// Raises the running maxima to the rows' largest scores, and turns the scores into P times 2^`log2_gain`.
  template <int kColumns>
  HEDDLE_DEVICE void exponentiate_with_new_max(Fragment<kColumns>& scores, const float (&scales)[2], uint32_t hidden,
                                               float log2_gain = 0) {
    hide_strips(scores, hidden);
    float top[2] = {-kInfinity, -kInfinity};
    scores.for_each([&](float& score, int, int half, int) { top[half] = fmaxf(top[half], score); });
    bool max_is_stable = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float previous = max_[half];
      raise_max(half, max_over_lanes(__fmul_rn(top[half], scales[half]), 4));
      // Scores that keep climbing, as under ALiBi, would make each try fail.
      const float rise = previous == -kInfinity ? 0 : max_[half] - previous;
      max_is_stable &= fabsf(max_[half]) < kHugeScore / 2 && rise < kSteepRise;
    }
    max_is_stable_ = __all_sync(kAllLanes, max_is_stable);

    float scale[2] = {scales[0], scales[1]};
    float offset[2] = {max_or_zero(0), max_or_zero(1)};
    if (__any_sync(kAllLanes, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kHugeScore)) {
      scores.for_each([&](float& score, int, int half, int) { score = __fmul_rn(score, scale[half]) - offset[half]; });
      scale[0] = scale[1] = 1;
      offset[0] = offset[1] = 0;
    }
    scores.for_each([&](float& score, int, int half, int) {
      score = probability_of(score, scale[half], offset[half], log2_gain);
      sum_[half] += score;
    });
  }

  /// Returns whether all of the warp's running maxima can stay, for scores up to `tops`, if P has room for `slack`
  /// nats.
  [[nodiscard]] HEDDLE_DEVICE bool can_skip_rescaling(const float (&tops)[2], float slack) const {
    return max_is_stable_ && __all_sync(kAllLanes, tops[0] <= max_[0] + slack && tops[1] <= max_[1] + slack);
  }

  /// Returns P of one score, after `can_skip_rescaling` has said true.
  HEDDLE_DEVICE float exponentiate_one(float score, int half, float scale, float log2_gain) {
    const float probability = probability_of(score, scale, max_[half], log2_gain);
    sum_[half] += probability;
    return probability;
  }

  /// Returns the factor that brings the output to the maxima that `exponentiate_with_new_max` has just set.
  [[nodiscard]] HEDDLE_DEVICE float correction(int half) const { return correction_[half]; }
  template <int kColumns>
  HEDDLE_DEVICE void rescale(Fragment<kColumns>& output) const {
    output.scale_rows(correction_);
  }

  /// Ends the rows: adds the sink's logit (-inf for none), normalizes `output` and multiplies it by `factor`.
  template <int kColumns>
  HEDDLE_DEVICE void finish(Fragment<kColumns>& output, float sink, float factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raise_max(half, sink);
      sum_[half] = sum_over_lanes(sum_[half], 4) + fast_exp(sink - max_or_zero(half));
      correction_[half] *= sum_[half] == 0 ? 0 : __fdividef(factor, sum_[half]);
    }
    output.scale_rows(correction_);
  }

  /// Returns the running maximum, or 0 while the row has no score.
  [[nodiscard]] HEDDLE_DEVICE float max_or_zero(int half) const { return max_[half] == -kInfinity ? 0 : max_[half]; }

  /// Returns the rest of the LSE, after `finish`.
  [[nodiscard]] HEDDLE_DEVICE float log_sum(int half) const { return __logf(sum_[half]); }

  /// Saves the two parts of the LSE for backward, for the rows from `first_query`. It must follow `finish`.
  template <typename T>
  HEDDLE_DEVICE void save(const ForwardParams& params, const Sequence& sequence, int head, int first_query) const {
    // The four lanes of two rows store a number each.
    const Lane lane;
    const bool is_lower = (lane.index & 1) != 0;
    const bool is_sum = (lane.index & 2) != 0;
    const float sum = is_lower ? sum_[1] : sum_[0];
    const float log_sum = sizeof(T) == 4 ? logf(sum) : __logf(sum);
    const int query = first_query + lane.row(is_lower ? 1 : 0);
    if (query >= sequence.query_length) return;
    auto* const stats = static_cast<float*>(is_sum ? params.row_log_sum.data : params.row_max.data);
    stats[params.row_max.offset(sequence.batch, head, sequence.query_offset + query)] =
        is_sum ? log_sum : (is_lower ? max_or_zero(1) : max_or_zero(0));
  }

 private:
  static constexpr float kSteepRise = 4;

  HEDDLE_DEVICE static float probability_of(float score, float scale, float running_max, float log2_gain) {
    return fast_exp2(fmaf(score, scale * kLog2E, fmaf(running_max, -kLog2E, log2_gain)));
  }

  /// Computes P under the old running maxima, and returns whether it is small enough for 16 bits. Since that test comes
  /// last, all other work hides between the exponentials. Four hidden strips in a row cost no arithmetic; smaller gaps
  /// do not pay for a branch.
  template <typename T, int kColumns>
  HEDDLE_DEVICE bool try_without_rescaling(Fragment<kColumns>& scores, float scale, uint32_t hidden,
                                           PackedFragment<kColumns>& probabilities) {
    constexpr float kLargestSum = 4096;
    constexpr int kPartStrips = smaller(kColumns / kStrip, 4);
    constexpr uint32_t kWholePart = (1U << kPartStrips) - 1;
    float sums[2] = {0, 0};
#pragma unroll
    for (int first = 0; first < kColumns / kStrip; first += kPartStrips) {
      if (((hidden >> first) & kWholePart) == kWholePart) {
        for_each_pair<kPartStrips * kStrip>(
            [&](int group, int half) { probabilities.at((2 * first) + group, half) = 0; });
        continue;
      }
      for_each_pair<kPartStrips * kStrip>([&](int own_group, int half) {
        const int group = (2 * first) + own_group;
        const float running_max = (hidden & (1U << (group / 2))) != 0 ? kInfinity : max_[half];
        const float low = probability_of(scores.at(group, half, 0), scale, running_max, 0);
        const float high = probability_of(scores.at(group, half, 1), scale, running_max, 0);
        sums[half] += low + high;
        probabilities.at(group, half) = pack_pair<T>(low, high);
      });
    }
    if (!__all_sync(kAllLanes, sums[0] + sums[1] <= kLargestSum)) return false;
    for (int half = 0; half < 2; ++half) sum_[half] += sums[half];
    return true;
  }

  HEDDLE_DEVICE void raise_max(int half, float candidate) {
    const float previous = max_[half];
    max_[half] = fmaxf(previous, candidate);
    correction_[half] = fast_exp(previous - max_or_zero(half));
    sum_[half] *= correction_[half];
  }

  float max_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // Each lane holds its own part, until `finish`.
  float correction_[2] = {0, 0};
  bool max_is_stable_ = false;  // All of the warp's running maxima are moderate, and likely to stay.
};

}  // namespace heddle::cuda::attention
