#pragma once

// The producer of quantized attention streams quantized keys and values past the queries that consumers hold.

#include <heddle/cuda/attention/hopper/backward/accumulators.cuh>
#include <heddle/cuda/attention/hopper/pipeline/work_queue.cuh>
#include <heddle/cuda/attention/hopper/sage/key_tile.cuh>

namespace heddle::cuda::attention::sage {

using Block = WarpRoles<3>;
inline constexpr int kQueries = Block::kConsumerWarps * kFragmentRows;
using Walk = KeyWalk<kQueries, kKeys, false>;

struct Arguments {
  Params params;
  Schedule schedule;
};

template <typename C>
struct Stream {
  static constexpr int kStages = 3;

  struct Step {
    Scales scales;
    int key;
    TileFlags flags;
  };

  union Scratch {
    Staging staging;
    AccumulatorPanel carried[C::kFp8Values ? C::kHeadDim / kPanelColumns : 1];  ///< OutputAccumulator's second level
  };

  ByteTile<kQueries> queries;
  typename C::Keys keys[kStages];
  typename C::Values values[kStages];
  Scratch scratch[Block::kConsumerWarps];
  Step steps[kStages];
  WorkQueue<> work_queue;
  Pipeline<kStages> pipeline;  ///< counts steps

  HEDDLE_DEVICE void init() {
    work_queue.init(Block::kConsumerWarps);
    pipeline.init(Block::kConsumerWarps);
  }

  HEDDLE_DEVICE void produce(const Arguments& arguments) {
    const Params& params = arguments.params;
    uint32_t work_count = 0;
    uint32_t step_count = 0;
    claim_items(arguments.schedule, params.work_counter, [&](Schedule::Item item) {
      const WorkTile& work = work_queue.draft(work_count, Walk::work(params, item));
      const bool has_steps = walk_tiles(
          Walk::candidates(params, work), [&](int tile) { return Walk::classify(params, work, tile * kKeys); },
          [&](int tile, TileFlags flags) {
            if ((flags & kFirst) != 0) work_queue.publish(work.number, WorkTile::Kind::kSteps);
            load_step({params, work.sequence.batch, work.key_head, tile * kKeys}, tile * kKeys, flags, step_count++);
          });
      if (!has_steps) work_queue.publish(work.number, WorkTile::Kind::kNoSteps);
      work_count = work.number + 1;
    });
    work_queue.stop(work_count);
  }

 private:
  HEDDLE_DEVICE void load_step(const KeyTile<C>& tile, int key, TileFlags flags, uint32_t number) {
    const uint32_t stage = pipeline.acquire(number);
    if (!elect_one()) return;
    Barrier& arrived = pipeline.full_barrier(number);
    steps[stage].key = key;
    steps[stage].flags = flags;
    arrived.arrive_expecting(sizeof(keys[0]) + sizeof(values[0]) + sizeof(Scales));
    tma_load_bytes(&keys[stage], tile.keys, sizeof(keys[0]), arrived);
    tma_load_bytes(&values[stage], tile.values, sizeof(values[0]), arrived);
    tma_load_bytes(&steps[stage].scales, tile.scales, sizeof(Scales), arrived);
  }
};

}  // namespace heddle::cuda::attention::sage
