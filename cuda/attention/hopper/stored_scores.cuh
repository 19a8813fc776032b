#pragma once

// What the two backward kernels of wide heads share.
//
// No block's registers hold dK and dV of such heads. But a score costs so much arithmetic there that a trip through
// memory is cheap beside it. So both kernels are plain tiled matrix products.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/hopper/work.cuh>

namespace heddle::cuda::attention {

/// The terms of a product that one step brings.
inline constexpr int kStepTerms = kPanelColumns;

/// Scores are stored as they lie in shared memory, so they move in plain copies of whole pages. Rows are queries.
using StoredSquare = Tile<kWarpgroupRows, kStepTerms>;

/// The square that holds a score, in `weights` or `grad_scores`.
HEDDLE_DEVICE StoredSquare& stored_square(void* scores, const BackwardParams& params, const Region& region,
                                          const Sequence& sequence, int head, int query, int key) {
  const Geometry& geometry = params.geometry;
  const Regions& regions = params.plan.regions;
  const int matrix = (sequence.index * geometry.heads) + head - (region.matrices.begin * geometry.heads_per_key_head);
  const int row = ((matrix * regions.queries) + query - region.queries.begin) / kWarpgroupRows;
  return static_cast<StoredSquare*>(
      scores)[(row * (regions.keys / kStepTerms)) + ((key - region.keys.begin) / kStepTerms)];
}

/// The flags of a region's tile. It is stored exactly when it is visible.
HEDDLE_DEVICE TileFlags classify_stored(const ForwardParams& params, const Sequence& sequence, int head, int query,
                                        int key) {
  if (!sequence.sees_any({query, query + kRegionTile}, {key, key + kRegionTile})) return 0;
  return classify_tile<kRegionTile, kRegionTile>(params.scores.mask, sequence, head, query, key);
}

/// Brings the operands of one product after another to two warpgroups. Both sides count the steps.
template <typename Step, int kStages>
class ProductStream {
 public:
  HEDDLE_DEVICE void init() { ring_.init(Roles<2>::kConsumerWarps); }

  /// Producer: has one lane call `load(step, arrived)`, which must fill all of it.
  template <typename Load>
  HEDDLE_DEVICE void push(uint32_t number, bool is_last, Load load) {
    const uint32_t stage = ring_.acquire(number);
    if (!elect_one()) return;
    is_last_[stage] = is_last;
    ring_.filled(number).arrive_expecting(sizeof(Step));
    load(steps_[stage], ring_.filled(number));
  }

  /// Consumer: calls `start(step)`, which adds to `sum`, up to the product's last step.
  template <int kColumns, typename Start>
  HEDDLE_DEVICE void multiply(Fragment<kColumns>& sum, uint32_t& count, Start start) {
    const uint32_t first = count;
    for (bool is_last = false; !is_last; ++count) {
      const uint32_t stage = ring_.wait(count);
      is_last = is_last_[stage];
      start(steps_[stage]);
      finish_products<1>();
      if (count != first) ring_.release(count - 1);
    }
    finish_products<0>(sum);
    ring_.release(count - 1);
  }

 private:
  Step steps_[kStages];
  bool is_last_[kStages];
  Ring<kStages> ring_;
};

}  // namespace heddle::cuda::attention
