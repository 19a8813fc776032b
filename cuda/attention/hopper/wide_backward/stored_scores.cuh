#pragma once

// What the two backward kernels of wide heads share.
//
// No block's registers hold dK and dV of such heads. But a score costs so much arithmetic there that a trip through
// memory is cheap beside it. So both kernels are plain tiled GEMMs.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/hopper/pipeline/work_queue.cuh>

namespace heddle::cuda::attention {

/// The part of a GEMM's K axis that one step loads.
inline constexpr int kStepK = kPanelColumns;

/// Scores are stored as they lie in shared memory, so they move in plain copies of whole pages. Rows are queries.
using StoredSquare = Tile<kWarpgroupRows, kStepK>;

/// Returns the square that holds a score, in `probabilities` or `grad_scores`.
HEDDLE_DEVICE StoredSquare& stored_square(void* scores, const BackwardParams& params, const Region& region,
                                          const Sequence& sequence, int head, int query, int key) {
  const Geometry& geometry = params.geometry;
  const Regions& regions = params.plan.regions;
  const int batch_head = (sequence.index * geometry.heads) + head - region.query_heads(geometry).begin;
  const int row = ((batch_head * regions.queries) + query - region.queries.begin) / kWarpgroupRows;
  return static_cast<StoredSquare*>(scores)[(row * (regions.keys / kStepK)) + ((key - region.keys.begin) / kStepK)];
}

/// Returns the flags of a region's tile. It is stored exactly when it is visible.
HEDDLE_DEVICE TileFlags classify_stored(const ForwardParams& params, const Sequence& sequence, int head, int query,
                                        int key) {
  if (!sequence.sees_any({query, query + kRegionTile}, {key, key + kRegionTile})) return 0;
  return classify_tile<kRegionTile, kRegionTile>(params.scores.mask, sequence, head, query, key);
}

/// A pipeline that brings the operands of one GEMM after another to two warpgroups. Both sides count the steps.
template <typename Step, int kStages>
class GemmPipeline {
 public:
  HEDDLE_DEVICE void init() { pipeline_.init(WarpRoles<2>::kConsumerWarps); }

  /// Adds a step, on the producer. One lane calls `load(step, arrived)`, which must fill the whole step.
  template <typename Load>
  HEDDLE_DEVICE void push(uint32_t number, bool is_last, Load load) {
    const uint32_t stage = pipeline_.acquire(number);
    if (!elect_one()) return;
    is_last_[stage] = is_last;
    pipeline_.full_barrier(number).arrive_expecting(sizeof(Step));
    load(steps_[stage], pipeline_.full_barrier(number));
  }

  /// Runs one GEMM, on a consumer: calls `start(step)`, which adds to `accumulator`, for each of its steps.
  template <int kColumns, typename Start>
  HEDDLE_DEVICE void mainloop(Fragment<kColumns>& accumulator, uint32_t& count, Start start) {
    const uint32_t first = count;
    for (bool is_last = false; !is_last; ++count) {
      const uint32_t stage = pipeline_.wait(count);
      is_last = is_last_[stage];
      start(steps_[stage]);
      wait_for_gemms<1>();
      if (count != first) pipeline_.release(count - 1);
    }
    wait_for_gemms<0>(accumulator);
    pipeline_.release(count - 1);
  }

 private:
  Step steps_[kStages];
  bool is_last_[kStages];
  Pipeline<kStages> pipeline_;
};

}  // namespace heddle::cuda::attention
