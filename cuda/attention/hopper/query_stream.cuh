#pragma once

// This is the producer of the main backward kernel, which holds a tile of keys and values and streams queries past it.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/hopper/overlapped_preprocess.cuh>
#include <heddle/cuda/attention/hopper/work_queue.cuh>

namespace heddle::cuda::attention {

struct BackwardArguments {
  TensorMap query_map;
  TensorMap grad_output_map;
  TensorMap key_map;
  TensorMap value_map;
  BackwardParams params;
  Schedule schedule;
  OverlappedPreprocess preprocess;
};

template <typename V>
struct QueryStream {
  static constexpr int kHeadDim = V::kHeadDim;
  static constexpr bool kGathers = V::kGathers;
  static constexpr int kKeys = backward_keys(kHeadDim);
  static constexpr int kQueries = backward_queries(kHeadDim);
  static constexpr int kStages = 2;
  /// A work tile needs its keys to the very end, so the next one's keys get a buffer of their own where there is room.
  static constexpr int kKeyStages = kHeadDim > 128 ? 1 : 2;
  using Block = WarpRoles<2>;
  using Walk = QueryWalk<kKeys, kQueries, kGathers>;
  using KeyTile = TokenTile<kKeys, kHeadDim, V::kChannelsFirst>;
  using ValueTile = TokenTile<kKeys, V::kValueDim, V::kChannelsFirst>;
  using QueryTile = TokenTile<kQueries, kHeadDim, V::kChannelsFirst>;
  using OutputTile = TokenTile<kQueries, V::kValueDim, V::kChannelsFirst>;

  struct Step {
    int query;  ///< its first query or, when gathered, its offset in the block list
    int head;
    TileFlags flags;
    int first_strip;  ///< its first strip in the dQ accumulator or, when gathered, that of query 0
    dropout::Stream dropout;
  };

  KeyTile keys[kKeyStages];
  ValueTile values;
  QueryTile queries[kStages];
  OutputTile grad_outputs[kStages];
  LseDelta lse_delta[kStages][kQueries / kStrip];
  // These are still read for a step's dQ after its tiles are released, so they have twice as many slots.
  Step steps[2 * kStages];
  Strip gathered[2 * kStages][kQueries / kStrip];
  int spare_words[kWarpgroupWarps];  ///< scratch space for OverlappedPreprocess
  SequenceCursor cursor;
  WorkQueue<> work_queue;
  Pipeline<kKeyStages> key_pipeline;  ///< This counts work tiles that have steps.
  Pipeline<1> value_pipeline;
  Pipeline<kStages> step_pipeline;
  Pipeline<2> grad_score_pipeline;  ///< This counts steps. Consumers fill these buffers for each other.

  static BackwardArguments arguments(const BackwardParams& params) {
    const int box = kGathers ? params.layout.by_key.run : kQueries;
    const Schedule schedule = Walk::schedule(params);
    return {
        .query_map = QueryTile::map_of(params.query, box),
        .grad_output_map = OutputTile::map_of(params.grad_output, box),
        .key_map = KeyTile::map_of(params.key),
        .value_map = ValueTile::map_of(params.value),
        .params = params,
        .schedule = schedule,
        .preprocess = {params, schedule},
    };
  }

  HEDDLE_DEVICE Step& step(uint32_t number) { return steps[number % (2 * kStages)]; }
  HEDDLE_DEVICE auto& strips(uint32_t number) { return gathered[number % (2 * kStages)]; }

  HEDDLE_DEVICE void init() {
    cursor = {};
    work_queue.init(Block::kConsumerWarps);
    key_pipeline.init(Block::kConsumerWarps);
    value_pipeline.init(Block::kConsumerWarps);
    step_pipeline.init(Block::kConsumerWarps);
    grad_score_pipeline.init(Block::kConsumerWarps, Block::kConsumerWarps * kWarpSize);
  }

  HEDDLE_DEVICE void produce(const BackwardArguments& arguments) {
    const BackwardParams& params = arguments.params;
    const bool owned = !kGathers && params.plan.query_gradient == QueryGradient::kOwned;
    Counts counts;
    claim_items(Walk::items(params, arguments.schedule, cursor), params.work_counter, [&](Schedule::Item item) {
      for (int offset = 0;; offset += kKeys) {
        WorkTile work = Walk::work(params, item);
        work.start += offset;
        work.load_index = counts.keys;
        // A block that owns dQ runs at least once, to write the zero gradients of queries that have no keys.
        if (work.start >= larger(work.sequence.key_rows, owned ? 1 : 0)) break;
        if (offset == 0) arguments.preprocess.wait(params, item.batch_head, work.sequence);
        stream_queries(arguments, work_queue.draft(counts.work_tiles, work), counts);
        if (!owned) break;
      }
    });
    work_queue.stop(counts.work_tiles);
  }

 private:
  struct Counts {
    uint32_t work_tiles = 0;
    uint32_t keys = 0;
    uint32_t steps = 0;
  };

  HEDDLE_DEVICE void stream_queries(const BackwardArguments& arguments, const WorkTile& work, Counts& counts) {
    const BackwardParams& params = arguments.params;
    const Sequence& sequence = work.sequence;
    const Walk walk(params, work);
    const bool has_steps = walk_tiles(
        walk.candidates(), [&](int index) { return walk.classify(index); },
        [&](int index, TileFlags flags) {
          const int head = walk.head(index);
          const int query = walk.query(index);
          // A block that owns dQ has an accumulator of its own.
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
          work_queue.publish(work.number, WorkTile::Kind::kSteps);
          load_held(keys, key_pipeline, arguments.key_map, work);
          load_held(&values, value_pipeline, arguments.value_map, work);
        });
    if (!has_steps) work_queue.publish(work.number, WorkTile::Kind::kNoSteps);
    counts.work_tiles = work.number + 1;
    counts.keys = work.load_index + (has_steps ? 1 : 0);
  }

  /// Loads the work tile's keys, or its values.
  template <typename Tokens, int kCount>
  HEDDLE_DEVICE static void load_held(Tokens* tiles, Pipeline<kCount>& pipeline, const TensorMap& map,
                                      const WorkTile& work) {
    const uint32_t stage = pipeline.acquire(work.load_index);
    if (!elect_one()) return;
    Barrier& arrived = pipeline.full_barrier(work.load_index);
    arrived.arrive_expecting(sizeof(Tokens));
    tiles[stage].load(map, keys_of(work.sequence, work.head), work.start, 0, arrived);
  }

  /// The consumers wait for these copies, so all else comes before the wait for a buffer. Gathering variants have no
  /// registers for that.
  HEDDLE_DEVICE void load_step(const BackwardArguments& arguments, const WorkTile& work, const Step& step,
                               uint32_t number) {
    const BlockLists& lists = arguments.params.layout.by_key;
    const LseDelta* first_lse_delta =
        lse_delta_of(arguments.params, work.sequence, step.head, kGathers ? 0 : step.query);
    // A layout excludes packing, so the queries are then all of a head's rows, which takes fewer registers to say.
    const auto locate = [&](const TensorMap& map) {
      return QueryTile::locate(
          map, kGathers ? HeadRows{work.sequence.batch, step.head, 0, map.rows} : queries_of(work.sequence, step.head));
    };
    LocatedRows of_queries;
    LocatedRows of_outputs;
    if constexpr (kGathers) {
      copy_strips(strips(number), lists, work, step.head, step.query);
    } else {
      // A shuffle keeps ptxas from putting the arithmetic off until after the wait.
      const auto settled = [](auto value) { return __shfl_sync(kAllLanes, value, 0); };
      const auto locate_now = [&](const TensorMap& map) {
        LocatedRows rows = locate(map);
        rows.low = settled(rows.low);
        rows.high = settled(rows.high);
        return rows;
      };
      of_queries = locate_now(arguments.query_map);
      of_outputs = locate_now(arguments.grad_output_map);
      first_lse_delta = reinterpret_cast<const LseDelta*>(settled(reinterpret_cast<uintptr_t>(first_lse_delta)));
    }
    if (!elect_one()) return;
    this->step(number) = step;

    const uint32_t stage = step_pipeline.acquire(number);
    Barrier& arrived = step_pipeline.full_barrier(number);
    arrived.arrive_expecting(sizeof(queries[0]) + sizeof(grad_outputs[0]) + sizeof(lse_delta[0]));
    const auto load_rows = [&](int query, int tile_row) {
      queries[stage].load(arguments.query_map, kGathers ? locate(arguments.query_map) : of_queries, query, 0, arrived,
                          tile_row);
      grad_outputs[stage].load(arguments.grad_output_map, kGathers ? locate(arguments.grad_output_map) : of_outputs,
                               query, 0, arrived, tile_row);
      tma_load_bytes(&lse_delta[stage][tile_row / kStrip], first_lse_delta + (kGathers ? query / kStrip : 0),
                     (kGathers ? lists.run : kQueries) / kStrip * sizeof(LseDelta), arrived);
    };
    kGathers ? for_each_run(strips(number), lists, load_rows) : load_rows(step.query, 0);
  }
};

}  // namespace heddle::cuda::attention
