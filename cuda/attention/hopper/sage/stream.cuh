#pragma once

// The producer of quantized attention. It holds 16-bit queries, and streams quantized keys and values past them.

#include <heddle/cuda/attention/hopper/query_sums.cuh>
#include <heddle/cuda/attention/hopper/sage/key_tile.cuh>
#include <heddle/cuda/attention/hopper/work.cuh>

namespace heddle::cuda::attention::sage {

inline constexpr int kQueries = 2 * kWarpgroupRows;
using Walk = KeyWalk<kQueries, kKeys, false>;

struct Arguments {
  CUtensorMap query_map;
  Params params;
  Schedule schedule;
};

template <typename C>
struct Stream {
  static constexpr int kStages = C::kFp8Values ? 4 : 2;
  static constexpr int kWarps = Roles<2>::kConsumerWarps;

  struct Step {
    Scales scales;
    int key;
    TileFlags flags;
  };

  union Scratch {
    Staging staging;
    WarpSums carried[C::kHeadDim / kPanelColumns];  ///< see OutputSum
  };

  Tile<kQueries, C::kHeadDim> queries;
  typename C::Keys keys[kStages];
  typename C::Values values[kStages];
  Scratch scratch[kWarps];
  Step steps[kStages];  ///< announced with the keys
  WorkQueue<> works;
  Ring<1> query_ring;      ///< counts works that have steps
  Ring<kStages> key_ring;  ///< counts steps
  Ring<kStages> value_ring;

  HEDDLE_DEVICE void init() {
    works.init(kWarps);
    query_ring.init(kWarps);
    key_ring.init(kWarps);
    value_ring.init(kWarps);
  }

  HEDDLE_DEVICE void produce(const Arguments& arguments) {
    const Params& params = arguments.params;
    uint32_t work_count = 0;
    uint32_t query_count = 0;
    uint32_t step_count = 0;
    claim_items(arguments.schedule, params.work_counter, [&](Schedule::Item item) {
      Work drafted = Walk::work(params, arguments.schedule, item);
      drafted.load = query_count;
      const Work& work = works.draft(work_count, drafted);
      const bool has_steps = walk_tiles(
          Walk::candidates(params, work), [&](int tile) { return Walk::classify(params, work, tile * kKeys); },
          [&](int tile, TileFlags flags) {
            if ((flags & kFirst) != 0) {
              works.publish(work.number, Work::Kind::kSteps);
              load_queries(arguments.query_map, work, query_count++);
            }
            load_step({params, work.sequence.batch, work.key_head, tile * kKeys}, tile * kKeys, flags, step_count++);
          });
      if (!has_steps) works.publish(work.number, Work::Kind::kNoSteps);
      ++work_count;
    });
    works.stop(work_count);
  }

 private:
  HEDDLE_DEVICE void load_queries(const CUtensorMap& map, const Work& work, uint32_t number) {
    query_ring.acquire(number);
    if (!elect_one()) return;
    query_ring.filled(number).arrive_expecting(sizeof(queries));
    queries.load(map, work.sequence.batch, work.head, work.start, 0, query_ring.filled(number));
  }

  HEDDLE_DEVICE void load_step(const KeyTile<C>& tile, int key, TileFlags flags, uint32_t number) {
    const uint32_t stage = key_ring.acquire(number);
    if (elect_one()) {
      Barrier& arrived = key_ring.filled(number);
      steps[stage].key = key;
      steps[stage].flags = flags;
      arrived.arrive_expecting(sizeof(keys[0]) + sizeof(Scales));
      load_bytes(&keys[stage], tile.keys, sizeof(keys[0]), arrived);
      load_bytes(&steps[stage].scales, tile.scales, sizeof(Scales), arrived);
    }
    value_ring.acquire(number);
    if (!elect_one()) return;
    value_ring.filled(number).arrive_expecting(sizeof(values[0]));
    load_bytes(&values[stage], tile.values, sizeof(values[0]), value_ring.filled(number));
  }
};

}  // namespace heddle::cuda::attention::sage
