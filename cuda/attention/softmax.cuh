#pragma once

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/warp/fragment.cuh>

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

/// How far, in nats, a score may pass the base of its row before the base is raised. Weights must have room for that.
/// float32's backward pass counts on an exact maximum.
template <typename T>
inline constexpr float kSlack = sizeof(T) == 4 ? 0 : 5;

/// The softmax of a lane's two rows, over tiles of keys that come one after another.
///
/// Weights are relative to a base near the row's largest score. After the first tiles it rarely has to rise, and a tile
/// that leaves it alone needs no exact maximum, no exchange between lanes and no rescaling.
class OnlineSoftmax {
 public:
  /// Turns scores, still to be multiplied by the positive `scale`, into weights. `hidden` is as in `hide_strips`. Four
  /// such strips in a row cost no arithmetic; smaller gaps do not pay for a branch.
  template <typename T, int kColumns>
  HEDDLE_DEVICE void weigh(Fragment<kColumns>& scores, float scale, uint32_t hidden) {
    weigh(scores, {scale, scale}, hidden, kSlack<T>, 0);
  }

  /// The same with a scale for each of the lane's rows, and weights that are 2^`log2_gain` times as large.
  template <int kColumns>
  HEDDLE_DEVICE void weigh(Fragment<kColumns>& scores, const float (&scales)[2], uint32_t hidden, float slack,
                           float log2_gain) {
    constexpr int kPart = smaller(kColumns, 64);
    constexpr uint32_t kWholePart = (1U << (kPart / 16)) - 1;
    const auto hidden_in = [&](int part) { return (hidden >> (4 * part)) & kWholePart; };
    const auto for_each_shown = [&](auto visit) {
      scores.template for_each_part<kPart>([&](Fragment<kPart>& part, int number) {
        if (hidden_in(number) != kWholePart) visit(part, number);
      });
    };
    for_each_shown([&](Fragment<kPart>& part, int number) { hide_strips(part, hidden_in(number)); });

    has_risen_ = !is_settled_;
    if (is_settled_) {
      // As integers, floats from 0 on keep their order, and Hopper takes the maximum of three at once.
      int top[2] = {0, 0};
      for_each_shown([&](Fragment<kPart>& part, int) {
        for_each_pair<kPart>([&](int group, int half) {
          top[half] =
              __vimax3_s32(top[half], __float_as_int(part.at(group, half, 0)), __float_as_int(part.at(group, half, 1)));
        });
      });
      const auto fits = [&](int half) {
        return __fmul_rn(__int_as_float(top[half]), scales[half]) <= max_[half] + slack;
      };
      has_risen_ = !__all_sync(kAllLanes, fits(0) && fits(1));
    }

    float scale[2] = {scales[0], scales[1]};
    float offset[2] = {max_[0], max_[1]};
    if (has_risen_) {
      float top[2] = {-kInfinity, -kInfinity};
      for_each_shown([&](Fragment<kPart>& part, int) {
        part.for_each([&](float& score, int, int half, int) { top[half] = fmaxf(top[half], score); });
      });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        raise_max(half, max_over_lanes(__fmul_rn(top[half], scale[half]), 4));
        offset[half] = base(half);
      }
      is_settled_ =
          __all_sync(kAllLanes, fminf(max_[0], max_[1]) >= -slack && fmaxf(max_[0], max_[1]) < kHugeScore / 2);
      if (__any_sync(kAllLanes, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kHugeScore)) {
        scores.for_each(
            [&](float& score, int, int half, int) { score = __fmul_rn(score, scale[half]) - offset[half]; });
        scale[0] = scale[1] = 1;
        offset[0] = offset[1] = 0;
      }
    }
    scores.template for_each_part<kPart>([&](Fragment<kPart>& part, int number) {
      if (hidden_in(number) == kWholePart) return part.clear();
      part.for_each([&](float& score, int, int half, int) {
        score = fast_exp2(fmaf(score, scale[half] * kLog2E, fmaf(offset[half], -kLog2E, log2_gain)));
        sum_[half] += score;
      });
    });
  }

  /// Tries to weigh a tile without raising a base: `keep(group, half, weights)` gets the lane's four weights in each 16
  /// columns, made from `score(group, half, odd)`. Returns whether each four add up to at most `limit`; if not, nothing
  /// has changed. Since the test comes last, all of the other work can hide between the exponentials.
  template <int kColumns, typename Score, typename Keep>
  HEDDLE_DEVICE bool try_weighing(Score score, const float (&scales)[2], float log2_gain, float limit, Keep keep) {
    float sums[2] = {sum_[0], sum_[1]};
    int largest = 0;  // of the sums of four, as an integer
    const auto weigh_four = [&](int group, int half) {
      const auto weight = [&](int i) {
        return fast_exp2(fmaf(score((2 * group) + (i / 2), half, i % 2), scales[half] * kLog2E,
                              fmaf(max_[half], -kLog2E, log2_gain)));
      };
      const float4 four{weight(0), weight(1), weight(2), weight(3)};
      const float sum = (four.x + four.y) + (four.z + four.w);
      sums[half] += sum;
      keep(group, half, four);
      return __float_as_int(sum);
    };
#pragma unroll
    for (int group = 0; group < kColumns / 16; ++group) {
      largest = __vimax3_s32(largest, weigh_four(group, 0), weigh_four(group, 1));
    }
    const bool is_moderate = fmaxf(fabsf(max_[0]), fabsf(max_[1])) <= kHugeScore;
    if (!__all_sync(kAllLanes, is_moderate && largest <= __float_as_int(limit))) return false;
    for (int half = 0; half < 2; ++half) sum_[half] = sums[half];
    has_risen_ = false;
    return true;
  }

  /// Brings a sum of earlier weights to the scale of the latest.
  template <int kColumns>
  HEDDLE_DEVICE void rescale(Fragment<kColumns>& weighted_sum) const {
    if (has_risen_) weighted_sum.scale_rows(correction_);
  }

  /// Whether the latest tile has raised a base in this warp, and what `rescale` multiplies a row by.
  [[nodiscard]] HEDDLE_DEVICE bool has_risen() const { return has_risen_; }
  [[nodiscard]] HEDDLE_DEVICE float correction(int half) const { return has_risen_ ? correction_[half] : 1; }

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
    const Lane lane;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = first_query + lane.row(half);
      if (lane.index % 4 != 0 || query >= sequence.query_length) continue;
      *params.row_max.row<float>(sequence.batch, head, sequence.query_offset + query) = base(half);
      *params.row_log_sum.row<float>(sequence.batch, head, sequence.query_offset + query) =
          sizeof(T) == 4 ? logf(sum_[half]) : __logf(sum_[half]);
    }
  }

 private:
  HEDDLE_DEVICE void raise_max(int half, float candidate) {
    const float previous = max_[half];
    max_[half] = fmaxf(previous, candidate);
    correction_[half] = fast_exp(previous - base(half));
    sum_[half] *= correction_[half];
  }

  float max_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // each lane's own part, until `finish`
  float correction_[2] = {0, 0};
  bool is_settled_ = false;  // all of the warp's bases are moderate, and no negative score can pass one
  bool has_risen_ = false;
};

}  // namespace heddle::cuda::attention
