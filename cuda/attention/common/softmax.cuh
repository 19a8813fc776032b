#pragma once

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
/// Weights are relative to a base near the row's largest score. After the first tile it rarely has to rise, and a tile
/// that leaves it alone needs no maximum, no exchange between lanes and no rescaling.
class OnlineSoftmax {
 public:
  /// Turns scores, still to be multiplied by the positive `scale`, into weights, and brings `weighted_sum` of the
  /// earlier ones to the same base. `hidden` is as in `hide_strips`.
  template <typename T, int kColumns, int kChannels>
  HEDDLE_DEVICE PackedFragment<kColumns> weigh(Fragment<kColumns>& scores, float scale, uint32_t hidden,
                                               Fragment<kChannels>& weighted_sum) {
    PackedFragment<kColumns> weights;
    if (is_settled_ && try_keeping_bases<T>(scores, scale, hidden, weights)) return weights;
    weigh_exactly(scores, {scale, scale}, hidden);
    rescale(weighted_sum);
    return pack<T>(scores);
  }

  /// Raises the bases to the rows' largest scores, and turns those into weights, 2^`log2_gain` times as large.
  template <int kColumns>
  HEDDLE_DEVICE void weigh_exactly(Fragment<kColumns>& scores, const float (&scales)[2], uint32_t hidden,
                                   float log2_gain = 0) {
    hide_strips(scores, hidden);
    float top[2] = {-kInfinity, -kInfinity};
    scores.for_each([&](float& score, int, int half, int) { top[half] = fmaxf(top[half], score); });
    bool is_settled = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float previous = max_[half];
      raise_max(half, max_over_lanes(__fmul_rn(top[half], scales[half]), 4));
      // Scores that keep climbing, as under ALiBi, would make each try fail.
      const float rise = previous == -kInfinity ? 0 : max_[half] - previous;
      is_settled &= fabsf(max_[half]) < kHugeScore / 2 && rise < kSteepRise;
    }
    is_settled_ = __all_sync(kAllLanes, is_settled);

    float scale[2] = {scales[0], scales[1]};
    float offset[2] = {base(0), base(1)};
    if (__any_sync(kAllLanes, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kHugeScore)) {
      scores.for_each([&](float& score, int, int half, int) { score = __fmul_rn(score, scale[half]) - offset[half]; });
      scale[0] = scale[1] = 1;
      offset[0] = offset[1] = 0;
    }
    scores.for_each([&](float& score, int, int half, int) {
      score = weight_of(score, scale[half], offset[half], log2_gain);
      sum_[half] += score;
    });
  }

  /// Whether all of the warp's bases can stay, for scores up to `tops`, if weights have room for `slack` nats.
  [[nodiscard]] HEDDLE_DEVICE bool has_room(const float (&tops)[2], float slack) const {
    return is_settled_ && __all_sync(kAllLanes, tops[0] <= max_[0] + slack && tops[1] <= max_[1] + slack);
  }

  /// The weight of one score, where there is such room.
  HEDDLE_DEVICE float weigh_one(float score, int half, float scale, float log2_gain) {
    const float weight = weight_of(score, scale, max_[half], log2_gain);
    sum_[half] += weight;
    return weight;
  }

  /// After `weigh_exactly`: what brings a sum of earlier weights to the new bases.
  [[nodiscard]] HEDDLE_DEVICE float correction(int half) const { return correction_[half]; }
  template <int kColumns>
  HEDDLE_DEVICE void rescale(Fragment<kColumns>& weighted_sum) const {
    weighted_sum.scale_rows(correction_);
  }

  /// Ends the rows: adds the sink's logit (-inf for none) and turns `weighted_sum` into `factor` times the average.
  template <int kColumns>
  HEDDLE_DEVICE void finish(Fragment<kColumns>& weighted_sum, float sink, float factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raise_max(half, sink);
      sum_[half] = sum_over_lanes(sum_[half], 4) + fast_exp(sink - base(half));
      correction_[half] *= sum_[half] == 0 ? 0 : __fdividef(factor, sum_[half]);
    }
    weighted_sum.scale_rows(correction_);
  }

  /// 0 while the row has no score.
  [[nodiscard]] HEDDLE_DEVICE float base(int half) const { return max_[half] == -kInfinity ? 0 : max_[half]; }

  /// After `finish`: saves what backward needs of the rows from `first_query`.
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
        is_sum ? log_sum : (is_lower ? base(1) : base(0));
  }

 private:
  static constexpr float kSteepRise = 4;

  HEDDLE_DEVICE static float weight_of(float score, float scale, float base, float log2_gain) {
    return fast_exp2(fmaf(score, scale * kLog2E, fmaf(base, -kLog2E, log2_gain)));
  }

  /// Returns whether the weights are small enough for 16 bits. Since that test comes last, all other work hides between
  /// the exponentials. Four hidden strips in a row cost no arithmetic; smaller gaps do not pay for a branch.
  template <typename T, int kColumns>
  HEDDLE_DEVICE bool try_keeping_bases(Fragment<kColumns>& scores, float scale, uint32_t hidden,
                                       PackedFragment<kColumns>& weights) {
    constexpr float kLargestSum = 4096;
    constexpr int kPartStrips = smaller(kColumns / kStrip, 4);
    constexpr uint32_t kWholePart = (1U << kPartStrips) - 1;
    float sums[2] = {0, 0};
#pragma unroll
    for (int first = 0; first < kColumns / kStrip; first += kPartStrips) {
      if (((hidden >> first) & kWholePart) == kWholePart) {
        for_each_pair<kPartStrips * kStrip>([&](int group, int half) { weights.at((2 * first) + group, half) = 0; });
        continue;
      }
      for_each_pair<kPartStrips * kStrip>([&](int own_group, int half) {
        const int group = (2 * first) + own_group;
        const float base = (hidden & (1U << (group / 2))) != 0 ? kInfinity : max_[half];
        const float low = weight_of(scores.at(group, half, 0), scale, base, 0);
        const float high = weight_of(scores.at(group, half, 1), scale, base, 0);
        sums[half] += low + high;
        weights.at(group, half) = pack_pair<T>(low, high);
      });
    }
    if (!__all_sync(kAllLanes, sums[0] + sums[1] <= kLargestSum)) return false;
    for (int half = 0; half < 2; ++half) sum_[half] += sums[half];
    return true;
  }

  HEDDLE_DEVICE void raise_max(int half, float candidate) {
    const float previous = max_[half];
    max_[half] = fmaxf(previous, candidate);
    correction_[half] = fast_exp(previous - base(half));
    sum_[half] *= correction_[half];
  }

  float max_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // each lane's own part, until `finish`
  float correction_[2] = {0, 0};
  bool is_settled_ = false;  // all of the warp's bases are moderate, and likely to stay
};

}  // namespace heddle::cuda::attention
