#pragma once

// The producer of the main backward kernel, which holds a tile of keys and values and streams queries past it.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/hopper/work.cuh>
#include <heddle/cuda/attention/score_gradients.cuh>

namespace heddle::cuda::attention {

struct BackwardArguments {
  CUtensorMap query_map;
  CUtensorMap grad_output_map;
  CUtensorMap key_map;
  CUtensorMap value_map;
  BackwardParams params;
  Schedule schedule;
};

template <typename V>
struct QueryStream {
  static constexpr int kHeadDim = V::kHeadDim;
  static constexpr bool kGathers = V::kGathers;
  static constexpr int kKeys = backward_keys(kHeadDim);
  static constexpr int kQueries = backward_queries(kHeadDim);
  static constexpr int kStages = 2;
  using Block = Roles<2>;
  using Walk = QueryWalk<kKeys, kQueries, kGathers>;
  using KeyTile = TokenTile<kKeys, kHeadDim, V::kChannelsFirst>;
  using QueryTile = TokenTile<kQueries, kHeadDim, V::kChannelsFirst>;

  struct Step {
    int query;  ///< when gathered, the offset in the list
    int head;
    TileFlags flags;
    int number;  ///< within its work
    dropout::Stream dropout;
  };

  KeyTile keys;
  KeyTile values;
  QueryTile queries[kStages];
  QueryTile grad_outputs[kStages];
  RowTerms terms[kStages][kQueries / kStrip];
  Strip strips[kStages][kQueries / kStrip];  ///< of gathered steps
  Step steps[kStages];
  WorkQueue<> works;
  Ring<1> key_ring;  ///< counts works that have steps
  Ring<kStages> step_ring;

  static BackwardArguments arguments(const BackwardParams& params) {
    const int box = kGathers ? params.layout.by_key.run : kQueries;
    return {
        .query_map = QueryTile::map_of(params.query, box),
        .grad_output_map = QueryTile::map_of(params.grad_output, box),
        .key_map = KeyTile::map_of(params.key),
        .value_map = KeyTile::map_of(params.value),
        .params = params,
        .schedule = Walk::schedule(params),
    };
  }

  HEDDLE_DEVICE void init() {
    works.init(Block::kConsumerWarps);
    key_ring.init(Block::kConsumerWarps);
    step_ring.init(Block::kConsumerWarps);
  }

  HEDDLE_DEVICE void produce(const BackwardArguments& arguments) {
    const BackwardParams& params = arguments.params;
    const bool owned = !kGathers && params.plan.query_gradient == QueryGradient::kOwned;
    Counts counts;
    claim_items(arguments.schedule, params.work_counter, [&](Schedule::Item item) {
      for (int start = Walk::first_key(params, item);; start += kKeys) {
        const Sequence sequence = params.geometry.sequence(item.matrix / params.key.heads);
        // An owner runs at least once, to write the zero gradients of queries that have no keys.
        if (start >= larger(sequence.key_rows, owned ? 1 : 0)) break;
        const Work work{.sequence = sequence,
                        .head = item.matrix % params.key.heads,
                        .start = start,
                        .split = item.tile % params.plan.splits,
                        .load = counts.keys};
        stream_queries(arguments, works.draft(counts.works, work), counts);
        if (!owned) break;
      }
    });
    works.stop(counts.works);
  }

 private:
  struct Counts {
    uint32_t works = 0;
    uint32_t keys = 0;
    uint32_t steps = 0;
  };

  HEDDLE_DEVICE void stream_queries(const BackwardArguments& arguments, const Work& work, Counts& counts) {
    const BackwardParams& params = arguments.params;
    const Sequence& sequence = work.sequence;
    const Walk walk(params, work);
    const bool has_steps = walk_tiles(
        walk.candidates(), [&](int index) { return walk.classify(index); },
        [&](int index, TileFlags flags) {
          const int head = walk.head(index);
          load_step(arguments, work, {walk.query(index), head, flags, index, dropout_stream(params, sequence, head)},
                    counts.steps++);
          if ((flags & kFirst) == 0) return;
          works.publish(counts.works, Work::Kind::kSteps);
          load_keys(arguments, work, counts.keys++);
        });
    if (!has_steps) works.publish(counts.works, Work::Kind::kNoSteps);
    ++counts.works;
  }

  HEDDLE_DEVICE void load_keys(const BackwardArguments& arguments, const Work& work, uint32_t number) {
    key_ring.acquire(number);
    if (!elect_one()) return;
    Barrier& arrived = key_ring.filled(number);
    const int row = work.sequence.key_offset + work.start;
    arrived.arrive_expecting(sizeof(keys) + sizeof(values));
    keys.load(arguments.key_map, work.sequence.batch, work.head, row, 0, arrived);
    values.load(arguments.value_map, work.sequence.batch, work.head, row, 0, arrived);
  }

  HEDDLE_DEVICE void load_step(const BackwardArguments& arguments, const Work& work, const Step& step,
                               uint32_t number) {
    const BlockLists& lists = arguments.params.layout.by_key;
    const uint32_t stage = step_ring.acquire(number);
    if constexpr (kGathers) copy_strips(strips[stage], lists, work, step.head, step.query);
    if (!elect_one()) return;
    steps[stage] = step;
    Barrier& arrived = step_ring.filled(number);
    arrived.arrive_expecting(sizeof(queries[0]) + sizeof(grad_outputs[0]) + sizeof(terms[0]));

    const int batch = work.sequence.batch;
    const int offset = work.sequence.query_offset;
    const RowTerms* const all_terms = row_terms(arguments.params, work.sequence, step.head, 0);
    const auto load_rows = [&](int query, int tile_row) {
      queries[stage].load(arguments.query_map, batch, step.head, offset + query, 0, arrived, tile_row);
      grad_outputs[stage].load(arguments.grad_output_map, batch, step.head, offset + query, 0, arrived, tile_row);
      load_bytes(&terms[stage][tile_row / kStrip], all_terms + (query / kStrip),
                 (kGathers ? lists.run : kQueries) / kStrip * sizeof(RowTerms), arrived);
    };
    kGathers ? for_each_run(strips[stage], lists, load_rows) : load_rows(step.query, 0);
  }
};

}  // namespace heddle::cuda::attention
