#pragma once

// The producer side of the main backward kernel, which holds a tile of keys and values and streams queries past
// it.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/hopper/backward/overlapped_preprocess.cuh>
#include <heddle/cuda/attention/hopper/pipeline/step_queue.cuh>

namespace heddle::cuda::attention {

struct BackwardArguments {
  TensorMap query_map;
  TensorMap grad_output_map;
  TensorMap key_map;
  TensorMap value_map;
  TensorMap grad_key_map;
  TensorMap grad_value_map;
  BackwardParams params;
  Schedule schedule;
  OverlappedPreprocess preprocess;
};

/// With `kSkips`, each warpgroup takes only the steps that a layout shows to its own keys. dQ is then left to its own
/// kernel, and the shared memory that dS and dQ would take holds two more stages.
template <typename V, bool kSkips>
struct BackwardConfig : V {
  static constexpr bool kSkipsSteps = kSkips;
};

/// `V` is a BackwardConfig.
template <typename V>
struct QueryStream {
  static constexpr int kHeadDim = V::kHeadDim;
  static constexpr bool kGathers = V::kGathers;
  static constexpr int kKeys = backward_keys(kHeadDim);
  static constexpr int kQueries = backward_queries(kHeadDim);
  static constexpr int kStages = V::kSkipsSteps ? 4 : 2;
  /// A work tile needs its keys to the very end, so the next one's keys get a buffer of their own where there is room.
  static constexpr int kKeyStages = kHeadDim > (V::kSkipsSteps ? 64 : 128) ? 1 : 2;
  static constexpr int kValueStages = V::kSkipsSteps ? kKeyStages : 1;
  /// The two warpgroups take 64 keys each. At the widest heads both take the same keys, one for dV and the other for
  /// dK, and dQ is left to its own kernel.
  static constexpr bool kSplitsGradients = kKeys == kWarpgroupRows;
  static constexpr bool kCanAddDq = !kSplitsGradients && !V::kSkipsSteps;
  static constexpr bool kCanOwnDq = !kGathers && kHeadDim <= 128;
  static constexpr bool kCanSplitHeads = kCanOwnDq && !V::kChannelsFirst;
  static constexpr bool kCanStoreByTma = kCanAddDq && kKeyStages > 1 && !V::kChannelsFirst;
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
  ValueTile values[kValueStages];
  QueryTile queries[kStages];
  OutputTile grad_outputs[kStages];
  LseDelta lse_delta[kStages][kQueries / kStrip];
  StepQueue<Step, kQueries / kStrip> steps;
  int spare_words[kWarpgroupWarps];  ///< scratch space for OverlappedPreprocess
  SequenceCursor cursor;
  /// With dropout a step takes longer to plan, so short work tiles are planned further ahead.
  WorkQueue<WorkTile, V::kDropout && kHeadDim == 64 ? 3 : 2> work_queue;
  Pipeline<kKeyStages> key_pipeline;  ///< counts work tiles that have steps
  Pipeline<kValueStages> value_pipeline;
  Pipeline<kStages> step_pipeline;
  /// The pipeline by which consumers hand each other a step's dS or, with kSplitsGradients, its S.
  Pipeline<kSplitsGradients ? 1 : 2> score_pipeline;

  HEDDLE_DEVICE static bool owns_dq(const BackwardParams& params) {
    return kCanOwnDq && params.plan.query_gradient == QueryGradient::kOwned;
  }

  /// Returns whether dK and dV leave by TMA, through a key buffer that the next work tile can do without.
  HEDDLE_HOST_DEVICE static bool stores_by_tma(const BackwardParams& params) {
    return kCanStoreByTma && params.plan.splits == 1 && !params.plan.splits_heads;
  }

  static BackwardArguments arguments(const BackwardParams& params) {
    const int box = kGathers ? params.layout.by_key.run : kQueries;
    const Schedule schedule = Walk::schedule(params);
    const auto map_for_stores = [&](const HeadsView& tensor) {
      return stores_by_tma(params) ? KeyTile::map_of(tensor, kWarpgroupRows) : TensorMap{};
    };
    return {
        .query_map = QueryTile::map_of(params.query, box),
        .grad_output_map = OutputTile::map_of(params.grad_output, box),
        .key_map = KeyTile::map_of(params.key),
        .value_map = ValueTile::map_of(params.value),
        .grad_key_map = map_for_stores(params.grad_key),
        .grad_value_map = map_for_stores(params.grad_value),
        .params = params,
        .schedule = schedule,
        .preprocess = {params, schedule},
    };
  }

  HEDDLE_DEVICE void init() {
    cursor = {};
    work_queue.init(Block::kConsumerWarps + 1);
    steps.init(1);
    key_pipeline.init(Block::kConsumerWarps);
    value_pipeline.init(Block::kConsumerWarps);
    step_pipeline.init(Block::kConsumerWarps);
    constexpr int kScoreWarps = kSplitsGradients ? kWarpgroupWarps : Block::kConsumerWarps;
    score_pipeline.init(kScoreWarps, kScoreWarps * kWarpSize);
  }

  HEDDLE_DEVICE void plan(const BackwardArguments& arguments) {
    const BackwardParams& params = arguments.params;
    Counts counts;
    claim_items(Walk::items(params, arguments.schedule, cursor), params.work_counter, [&](Schedule::Item item) {
      for (int offset = 0;; offset += kKeys) {
        WorkTile work = Walk::work(params, item);
        work.start += offset;
        work.load_index = counts.keys;
        // A block that owns dQ runs at least once, to write the zero gradients of queries that have no keys.
        if (work.start >= larger(work.sequence.key_rows, owns_dq(params) ? 1 : 0)) break;
        const WorkTile& drafted = work_queue.draft(counts.work_tiles, work);
        if (offset == 0) arguments.preprocess.wait(params, drafted);
        plan_steps(params, drafted, counts);
        if (!owns_dq(params)) break;
      }
    });
    work_queue.stop(counts.work_tiles);
  }

  /// Loads each tile as soon as its buffer is free, on a spare warp.
  HEDDLE_DEVICE void load(const BackwardArguments& arguments) {
    uint32_t step_count = 0;
    work_queue.for_each([&](const WorkTile& work) {
      if (work.kind != WorkTile::Kind::kSteps) return;
      if (kKeyStages > 1 && elect_one()) load_held(keys, key_pipeline, arguments.key_map, work);
      fence_global_for_async_proxy();  // The preprocess has written the LSE and delta.
      steps.load_each(step_count, step_pipeline, [&](uint32_t number) {
        return
            [&, number, sources = locate_step(arguments, work, steps.step(number))](uint32_t stage, Barrier& arrived) {
              load_step(arguments, sources, number, stage, arrived);
              if ((steps.step(number).flags & kFirst) == 0) return;
              load_held(values, value_pipeline, arguments.value_map, work);
              if (kKeyStages == 1) load_held(keys, key_pipeline, arguments.key_map, work);
            };
      });
    });
  }

 private:
  struct StepSources {
    LocatedRows queries;
    LocatedRows grad_outputs;
    const LseDelta* lse_delta;
    int query;
  };

  struct Counts {
    uint32_t work_tiles = 0;
    uint32_t keys = 0;
    uint32_t steps = 0;
  };

  HEDDLE_DEVICE void plan_steps(const BackwardParams& params, const WorkTile& work, Counts& counts) {
    const Sequence& sequence = work.sequence;
    const Walk walk(params, work);
    const bool has_steps = walk_tiles(
        walk.candidates(),
        [&](int index) {
          return owns_dq(params) ? walk.classify_as_owner(index) : walk.classify(index) | kResumes | kCarries;
        },
        [&](int index, TileFlags flags) {
          const int head = walk.head(index);
          const int query = walk.query(index);
          if constexpr (kGathers)
            copy_strips(steps.draft_strips(counts.steps), params.layout.by_key, work, head, query);
          // A block that owns dQ has an accumulator of its own.
          const int first_strip =
              owns_dq(params) ? ((block_index() * params.plan.carried_tiles) + index) * (kQueries / kStrip)
                              : static_cast<int>(row_strip(params.geometry, sequence, head, kGathers ? 0 : query));
          steps.push(counts.steps++, {query, head, flags, first_strip,
                                      V::kDropout ? dropout_stream(params, sequence, head) : dropout::Stream()});
          if ((flags & kFirst) != 0) work_queue.publish(work.number, WorkTile::Kind::kSteps);
        });
    if (!has_steps) work_queue.publish(work.number, WorkTile::Kind::kNoSteps);
    counts.work_tiles = work.number + 1;
    counts.keys = work.load_index + (has_steps ? 1 : 0);
  }

  /// Loads the work tile's keys, or its values.
  template <typename Tokens, int kCount>
  HEDDLE_DEVICE static void load_held(Tokens* tiles, Pipeline<kCount>& pipeline, const TensorMap& map,
                                      const WorkTile& work) {
    const LocatedRows source = Tokens::locate(map, keys_of(work.sequence, work.head));
    const uint32_t stage = pipeline.acquire(work.load_index);
    Barrier& arrived = pipeline.full_barrier(work.load_index);
    arrived.arrive_expecting(sizeof(Tokens));
    tiles[stage].load(map, source, work.start, 0, arrived);
  }

  /// The consumers wait for a step's copies, so their addresses are found before the wait for their buffer.
  HEDDLE_DEVICE static StepSources locate_step(const BackwardArguments& arguments, const WorkTile& work,
                                               const Step& step) {
    // A shuffle keeps ptxas from putting the arithmetic off until after the wait.
    const auto settled = [](auto value) { return __shfl_sync(kAllLanes, value, 0); };
    const auto locate = [&](const TensorMap& map) {
      LocatedRows rows = QueryTile::locate(map, queries_of(work.sequence, step.head));
      rows.low = settled(rows.low);
      rows.high = settled(rows.high);
      return rows;
    };
    const auto of_head = reinterpret_cast<uintptr_t>(lse_delta_of(arguments.params, work.sequence, step.head, 0));
    return {locate(arguments.query_map), locate(arguments.grad_output_map),
            reinterpret_cast<const LseDelta*>(settled(of_head)), step.query};
  }

  HEDDLE_DEVICE void load_step(const BackwardArguments& arguments, const StepSources& sources, uint32_t number,
                               uint32_t stage, Barrier& arrived) {
    const BlockLists& lists = arguments.params.layout.by_key;
    arrived.arrive_expecting(sizeof(queries[0]) + sizeof(grad_outputs[0]) + sizeof(lse_delta[0]));
    const auto load_rows = [&](int query, int tile_row) {
      queries[stage].load(arguments.query_map, sources.queries, query, 0, arrived, tile_row);
      grad_outputs[stage].load(arguments.grad_output_map, sources.grad_outputs, query, 0, arrived, tile_row);
      tma_load_bytes(&lse_delta[stage][tile_row / kStrip], sources.lse_delta + (query / kStrip),
                     (kGathers ? lists.run : kQueries) / kStrip * sizeof(LseDelta), arrived);
    };
    kGathers ? for_each_run(steps.strips(number), lists, load_rows) : load_rows(sources.query, 0);
  }
};

}  // namespace heddle::cuda::attention
