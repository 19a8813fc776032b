#pragma once

#include <heddle/cuda/attention/common/score_gradients.cuh>

namespace heddle::cuda::attention::sm80 {

/// Calls `visit(value, sum)` for each of a lane's values of dQ, from (`query`, `channel`), with its float32 sum. Sums
/// lie in memory as they do in registers, so that every access is coalesced.
template <int kColumns, typename Visit>
HEDDLE_DEVICE void with_query_sums(const BackwardParams& params, int head_dim, const Sequence& sequence, int head,
                                   int query, int channel, Fragment<kColumns>& values, Visit visit) {
  float* const sums = params.sums +
                      (((row_strip(params.geometry, sequence, head, query) * head_dim) + channel) * kStrip) +
                      Lane().index;
#pragma unroll
  for (int i = 0; i < Fragment<kColumns>::kSize; ++i) visit(values.values[i], sums[i * kWarpSize]);
}

}  // namespace heddle::cuda::attention::sm80
