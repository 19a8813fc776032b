#pragma once

// The producer of the main backward kernel, which holds a tile of keys and values and streams queries past it.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/hopper/rows_ahead.cuh>
#include <heddle/cuda/attention/hopper/work.cuh>

namespace heddle::cuda::attention {

struct BackwardArguments {
  CUtensorMap query_map;
  CUtensorMap grad_output_map;
  CUtensorMap key_map;
  CUtensorMap value_map;
  BackwardParams params;
  Schedule schedule;
  RowsAhead rows;
};

template <typename V>
struct QueryStream {
  static constexpr int kHeadDim = V::kHeadDim;
  static constexpr bool kGathers = V::kGathers;
  static constexpr int kKeys = backward_keys(kHeadDim);
  static constexpr int kQueries = backward_queries(kHeadDim);
  static constexpr int kStages = 2;
  /// A work needs its keys to the very end, so the next work's get a buffer of their own where there is room.
  static constexpr int kKeyStages = kHeadDim == kMaxNarrowHeadDim ? 1 : 2;
  using Block = Roles<2>;
  using Walk = QueryWalk<kKeys, kQueries, kGathers>;
  using KeyTile = TokenTile<kKeys, kHeadDim, V::kChannelsFirst>;
  using QueryTile = TokenTile<kQueries, kHeadDim, V::kChannelsFirst>;

  struct Step {
    int query;  ///< when gathered, the offset in the list
    int head;
    TileFlags flags;
    int first_strip;  ///< of its sums of dQ; when gathered, of query 0's
    dropout::Stream dropout;
  };

  KeyTile keys[kKeyStages];
  KeyTile values;
  QueryTile queries[kStages];
  QueryTile grad_outputs[kStages];
  RowTerms terms[kStages][kQueries / kStrip];
  // These are still read for a step's dQ after its tiles are released, so they take turns half as often.
  Step steps[2 * kStages];
  Strip gathered[2 * kStages][kQueries / kStrip];
  int spare_words[kWarpgroupWarps];  ///< for RowsAhead
  WorkQueue<> works;
  Ring<kKeyStages> key_ring;  ///< counts works that have steps
  Ring<1> value_ring;
  Ring<kStages> step_ring;
  Ring<2> grad_score_ring;  ///< counts steps; consumers fill these buffers for each other

  static BackwardArguments arguments(const BackwardParams& params) {
    const int box = kGathers ? params.layout.by_key.run : kQueries;
    const Schedule schedule = Walk::schedule(params);
    return {
        .query_map = QueryTile::map_of(params.query, box),
        .grad_output_map = QueryTile::map_of(params.grad_output, box),
        .key_map = KeyTile::map_of(params.key),
        .value_map = KeyTile::map_of(params.value),
        .params = params,
        .schedule = schedule,
        .rows = {params, schedule},
    };
  }

  HEDDLE_DEVICE Step& step(uint32_t number) { return steps[number % (2 * kStages)]; }
  HEDDLE_DEVICE auto& strips(uint32_t number) { return gathered[number % (2 * kStages)]; }

  HEDDLE_DEVICE void init() {
    works.init(Block::kConsumerWarps);
    key_ring.init(Block::kConsumerWarps);
    value_ring.init(Block::kConsumerWarps);
    step_ring.init(Block::kConsumerWarps);
    grad_score_ring.init(Block::kConsumerWarps, Block::kConsumerWarps * kWarpSize);
  }

  HEDDLE_DEVICE void produce(const BackwardArguments& arguments) {
    const BackwardParams& params = arguments.params;
    const bool owned = !kGathers && params.plan.query_gradient == QueryGradient::kOwned;
    Counts counts;
    claim_items(arguments.schedule, params.work_counter, [&](Schedule::Item item) {
      for (int offset = 0;; offset += kKeys) {
        Work work = Walk::work(params, item);
        work.start += offset;
        work.load = counts.keys;
        // An owner runs at least once, to write the zero gradients of queries that have no keys.
        if (work.start >= larger(work.sequence.key_rows, owned ? 1 : 0)) break;
        if (offset == 0) arguments.rows.wait(params, item.matrix, work.sequence);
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
          const int query = walk.query(index);
          // An owner has sums of its own.
          const int first_strip =
              !kGathers && params.plan.query_gradient == QueryGradient::kOwned
                  ? ((block_index() * params.plan.carried_tiles) + index) * (kQueries / kStrip)
                  : static_cast<int>(row_strip(params.geometry, sequence, head, kGathers ? 0 : query));
          load_step(arguments, work,
                    {query, head, flags, first_strip,
                     V::kDropout ? dropout_stream(params, sequence, head) : dropout::Stream()},
                    counts.steps++);
          __syncwarp();
          if ((flags & kFirst) == 0) return;
          works.publish(work.number, Work::Kind::kSteps);
          load_held(keys, key_ring, arguments.key_map, work);
          load_held(&values, value_ring, arguments.value_map, work);
        });
    if (!has_steps) works.publish(work.number, Work::Kind::kNoSteps);
    counts.works = work.number + 1;
    counts.keys = work.load + (has_steps ? 1 : 0);
  }

  /// The work's keys, or its values.
  template <int kCount>
  HEDDLE_DEVICE static void load_held(KeyTile* tiles, Ring<kCount>& ring, const CUtensorMap& map, const Work& work) {
    const uint32_t stage = ring.acquire(work.load);
    if (!elect_one()) return;
    Barrier& arrived = ring.filled(work.load);
    arrived.arrive_expecting(sizeof(KeyTile));
    tiles[stage].load(map, work.sequence.batch, work.head, work.sequence.key_offset + work.start, 0, arrived);
  }

  HEDDLE_DEVICE void load_step(const BackwardArguments& arguments, const Work& work, const Step& step,
                               uint32_t number) {
    const BlockLists& lists = arguments.params.layout.by_key;
    // All else comes before the wait for a buffer, so that its copies start the moment it is free.
    if constexpr (kGathers) copy_strips(strips(number), lists, work, step.head, step.query);
    if (!elect_one()) return;
    this->step(number) = step;
    const int batch = work.sequence.batch;
    const int offset = work.sequence.query_offset;
    const RowTerms* const all_terms = row_terms(arguments.params, work.sequence, step.head, 0);

    const uint32_t stage = step_ring.acquire(number);
    Barrier& arrived = step_ring.filled(number);
    arrived.arrive_expecting(sizeof(queries[0]) + sizeof(grad_outputs[0]) + sizeof(terms[0]));
    const auto load_rows = [&](int query, int tile_row) {
      queries[stage].load(arguments.query_map, batch, step.head, offset + query, 0, arrived, tile_row);
      grad_outputs[stage].load(arguments.grad_output_map, batch, step.head, offset + query, 0, arrived, tile_row);
      load_bytes(&terms[stage][tile_row / kStrip], all_terms + (query / kStrip),
                 (kGathers ? lists.run : kQueries) / kStrip * sizeof(RowTerms), arrived);
    };
    kGathers ? for_each_run(strips(number), lists, load_rows) : load_rows(step.query, 0);
  }
};

}  // namespace heddle::cuda::attention
