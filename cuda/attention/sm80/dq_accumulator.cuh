#pragma once

#include <heddle/cuda/attention/common/score_gradients.cuh>

namespace heddle::cuda::attention::sm80 {

/// Calls `visit(value, accumulator)` for each of a lane's values of dQ, from (`query`, `channel`). The float32
/// accumulator lies in memory as it does in registers, so that every access is coalesced.
template <int kColumns, typename Visit>
HEDDLE_DEVICE void with_dq_accumulator(const BackwardParams& params, int head_dim, const Sequence& sequence, int head,
                                       int query, int channel, Fragment<kColumns>& values, Visit visit) {
  float* const accumulator = params.accumulators +
                             (((row_strip(params.geometry, sequence, head, query) * head_dim) + channel) * kStrip) +
                             Lane().index;
#pragma unroll
  for (int i = 0; i < Fragment<kColumns>::kSize; ++i) visit(values.values[i], accumulator[i * kWarpSize]);
}

}  // namespace heddle::cuda::attention::sm80
