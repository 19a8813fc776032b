#pragma once

// Decoding splits the keys, first over blocks and then over a block's warps. Each part is attention over its own keys,
// and parts are merged by their log-sum-exps, as in Flash-Decoding (Dao et al., 2023).

#include <heddle/cuda/attention/common/softmax.cuh>

namespace heddle::cuda::attention::sm80::decode {

/// The rows of a key head are the queries of all the heads that read it, with the heads varying fastest.
struct Row {
  int head;
  int query;

  HEDDLE_DEVICE static Row of(const Geometry& geometry, int key_head, int number) {
    const int group = geometry.heads_per_key_head;
    return {(key_head * group) + (number % group), number / group};
  }
};

/// One row's attention over some of its keys.
template <int kHeadDim>
struct alignas(32) Part {
  float output[kHeadDim];
  float max;
  float log_sum;  ///< -inf, beside an output of zeros, when the row sees none of those keys

  /// The four lanes that hold a row of a fragment call this.
  HEDDLE_DEVICE void write(const Fragment<kHeadDim>& outputs, const OnlineSoftmax& softmax, int half) {
    const Lane lane;
#pragma unroll
    for (int group = 0; group < kHeadDim / 8; ++group) {
      store_pair(output + lane.column(group, 0), outputs.at(group, half, 0), outputs.at(group, half, 1));
    }
    if (lane.column(0, 0) != 0) return;
    max = softmax.max_or_zero(half);
    log_sum = softmax.log_sum(half);
  }
};

/// A warp merges the parts of one row. Each lane holds some neighbouring channels.
template <int kHeadDim>
class Merger {
 public:
  /// `sink` is a logit whose value is zero, or -inf.
  HEDDLE_DEVICE Merger(const Part<kHeadDim>* parts, int count, float sink) {
    const int lane = lane_index();
    float top = sink;
    for (int n = lane; n < count; n += kWarpSize) {
      if (parts[n].log_sum != -kInfinity) top = fmaxf(top, parts[n].max);
    }
    top = max_over_lanes(top, kWarpSize);
    max_ = top == -kInfinity ? 0 : top;

    float sum = fast_exp(sink - max_);
#pragma unroll 16
    for (int n = 0; n < count; ++n) {
      const float weight = fast_exp((parts[n].max - max_) + parts[n].log_sum);
      const Channels values = load_vector<float, kChannels>(parts[n].output + first_channel());
      sum += weight;
      for (int i = 0; i < kChannels; ++i) output_.values[i] += weight * values.values[i];
    }
    for (float& value : output_.values) value *= sum == 0 ? 0 : 1 / sum;
    log_sum_ = __logf(sum);
  }

  HEDDLE_DEVICE void store(Part<kHeadDim>& part) const {
    store_floats<float>(part.output, first_channel(), output_);
    if (lane_index() != 0) return;
    part.max = max_;
    part.log_sum = log_sum_;
  }

  /// Stores the row as the call's result.
  template <typename T>
  HEDDLE_DEVICE void store(const ForwardParams& params, int batch, Row row) const {
    if (first_channel() < params.output.columns) {
      store_floats<T>(params.output.row<T>(batch, row.head, row.query), first_channel(), output_);
    }
    if (lane_index() != 0) return;
    *params.row_max.row<float>(batch, row.head, row.query) = max_;
    *params.row_log_sum.row<float>(batch, row.head, row.query) = log_sum_;
  }

 private:
  static constexpr int kChannels = kHeadDim / kWarpSize;
  using Channels = Vector<float, kChannels>;

  HEDDLE_DEVICE static int first_channel() { return lane_index() * kChannels; }

  Channels output_{};
  float max_;
  float log_sum_;
};

HEDDLE_DEVICE float sink_of(const ForwardParams& params, int head) {
  return params.sinks != nullptr ? params.sinks[head] : -kInfinity;
}

}  // namespace heddle::cuda::attention::sm80::decode
