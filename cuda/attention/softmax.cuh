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

/// The softmax of a lane's two rows, over tiles of keys that come one after another.
class OnlineSoftmax {
 public:
  /// Turns scores, still to be multiplied by the positive `scale`, into weights relative to the largest so far.
  /// `hidden` is as in `hide_strips`. Four such strips in a row cost no arithmetic; smaller gaps do not pay for a
  /// branch.
  template <int kColumns>
  HEDDLE_DEVICE void weigh(Fragment<kColumns>& scores, float scale, uint32_t hidden) {
    weigh<0>(scores, {scale, scale}, hidden);
  }

  /// The same with a scale for each of the lane's rows, and weights that are 2^kLog2Gain times as large.
  template <int kLog2Gain, int kColumns>
  HEDDLE_DEVICE void weigh(Fragment<kColumns>& scores, const float (&scales)[2], uint32_t hidden) {
    float scale[2] = {scales[0], scales[1]};
    constexpr int kPart = smaller(kColumns, 64);
    constexpr uint32_t kWholePart = (1U << (kPart / 16)) - 1;
    const auto hidden_in = [&](int part) { return (hidden >> (4 * part)) & kWholePart; };
    float tile_max[2] = {-kInfinity, -kInfinity};
    scores.template for_each_part<kPart>([&](Fragment<kPart>& part, int number) {
      if (hidden_in(number) == kWholePart) return;
      hide_strips(part, hidden_in(number));
      part.for_each([&](float& score, int, int half, int) { tile_max[half] = fmaxf(tile_max[half], score); });
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) raise_max(half, max_over_lanes(__fmul_rn(tile_max[half], scale[half]), 4));

    float offset[2] = {base(0), base(1)};
    if (__any_sync(kAllLanes, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kHugeScore)) {
      scores.for_each([&](float& score, int, int half, int) { score = __fmul_rn(score, scale[half]) - offset[half]; });
      scale[0] = scale[1] = 1;
      offset[0] = offset[1] = 0;
    }
    scores.template for_each_part<kPart>([&](Fragment<kPart>& part, int number) {
      if (hidden_in(number) == kWholePart) return part.clear();
      part.for_each([&](float& score, int, int half, int) {
        score = fast_exp2(fmaf(score, scale[half] * kLog2E,
                               kLog2Gain == 0 ? offset[half] * -kLog2E : kLog2Gain - (offset[half] * kLog2E)));
        sum_[half] += score;
      });
    });
  }

  /// Brings a sum of earlier weights to the scale of the latest.
  template <int kColumns>
  HEDDLE_DEVICE void rescale(Fragment<kColumns>& weighted_sum) const {
    weighted_sum.scale_rows(correction_);
  }

  [[nodiscard]] HEDDLE_DEVICE float correction(int half) const { return correction_[half]; }

  /// Ends the rows: adds the sink's logit (-inf for none) and turns `weighted_sum` into `factor` times the average.
  template <int kColumns>
  HEDDLE_DEVICE void finish(Fragment<kColumns>& weighted_sum, float sink, float factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      raise_max(half, sink);
      sum_[half] = sum_over_lanes(sum_[half], 4) + fast_exp(sink - base(half));
      correction_[half] *= sum_[half] == 0 ? 0 : __fdividef(factor, sum_[half]);
    }
    rescale(weighted_sum);
  }

  /// The row's largest score, or 0 while it has none.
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
};

}  // namespace heddle::cuda::attention
