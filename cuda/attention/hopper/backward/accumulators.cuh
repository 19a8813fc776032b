#pragma once

// The float32 accumulator of dQ lies in memory as it does in registers, so that every access is coalesced and none is
// shuffled. A strip of 16 queries has an AccumulatorPanel for each 64 channels. Where the plan splits
// heads, dK and dV have accumulators of the same kind.

#include <heddle/cuda/attention/params.h>
#include <heddle/cuda/ptx/hopper/wgmma.cuh>
#include <heddle/cuda/ptx/sm80/tile.cuh>

namespace heddle::cuda::attention {

struct AccumulatorPanel {
  using Values = Fragment<hopper::kPanelColumns>;
  static constexpr int kGroups = hopper::kPanelColumns / 8;

  float4 groups[kGroups][kWarpSize];

  HEDDLE_DEVICE void write(const Values& values) {
    const Lane lane;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      groups[g][lane.index] = {values.at(g, 0, 0), values.at(g, 0, 1), values.at(g, 1, 0), values.at(g, 1, 1)};
    }
  }

  /// Adds a fragment to as many consecutive panels as it covers.
  template <int kColumns>
  HEDDLE_DEVICE static void add_atomically(AccumulatorPanel* panels, const Fragment<kColumns>& values) {
    const Lane lane;
#pragma unroll
    for (int g = 0; g < kColumns / 8; ++g) {
      cuda::add_atomically<4>(&panels[g / kGroups].groups[g % kGroups][lane.index].x, &values.values[4 * g]);
    }
  }

  /// Starts to copy a panel in global memory to this one in shared memory. Each lane copies what it will read.
  HEDDLE_DEVICE void fetch(const AccumulatorPanel& source, int channels) {
    const Lane lane;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      cuda::sm80::load_chunk(&groups[g][lane.index], &source.groups[g][lane.index], 8 * g < channels);
    }
  }

  [[nodiscard]] HEDDLE_DEVICE Values read() const {
    const Lane lane;
    Values values;
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const float4 stored = groups[g][lane.index];
      values.at(g, 0, 0) = stored.x;
      values.at(g, 0, 1) = stored.y;
      values.at(g, 1, 0) = stored.z;
      values.at(g, 1, 1) = stored.w;
    }
    return values;
  }

  HEDDLE_DEVICE void add_to(Values& values) const {
    const Values stored = read();
    values.for_each([&](float& value, int group, int half, int odd) { value += stored.at(group, half, odd); });
  }
};

/// Returns the accumulator of a strip of queries, for the channels from `channel`.
template <int kHeadDim>
HEDDLE_DEVICE AccumulatorPanel& dq_accumulator_panel(const BackwardParams& params, int64_t strip, int channel) {
  const int64_t panel = (strip * (kHeadDim / hopper::kPanelColumns)) + (channel / hopper::kPanelColumns);
  return reinterpret_cast<AccumulatorPanel*>(params.accumulators)[panel];
}

/// Returns the first panel of a strip of keys, in the accumulator of dK or in that of dV.
template <int kHeadDim>
HEDDLE_DEVICE AccumulatorPanel* dkv_accumulator_panels(const BackwardParams& params, int sequence, int key_head,
                                                       int key, bool of_values) {
  const int strips_per_head = ceil_div(params.geometry.max_keys, kQueryPadding) * (kQueryPadding / kStrip);
  const int64_t strip = (int64_t{(sequence * params.key.heads) + key_head} * strips_per_head) + (key / kStrip);
  float* const first = params.accumulators + (params.plan.accumulator_floats - params.plan.key_floats);
  return reinterpret_cast<AccumulatorPanel*>(first) +
         (((2 * strip) + (of_values ? 1 : 0)) * (kHeadDim / hopper::kPanelColumns));
}

}  // namespace heddle::cuda::attention
