#pragma once

// The producer side of the kernels that hold a tile of queries and stream keys and values past it.

#include <heddle/cuda/attention/common/scores.cuh>
#include <heddle/cuda/attention/hopper/pipeline/step_queue.cuh>

namespace heddle::cuda::attention {

/// `Config` is a Variant with kWarpgroups, kQueries, kKeys (per step), kQueryStages, kKeyStages, kValueStages,
/// kHasStaging and kQueryTensors: 1 for the queries alone, 2 for the output's gradient beside them.
template <typename Config>
struct KeyStream {
  static constexpr int kQueries = Config::kQueries;
  using Block = WarpRoles<Config::kWarpgroups>;
  using Walk = KeyWalk<kQueries, Config::kKeys, Config::kGathers>;
  using QueryTile = TokenTile<kQueries, Config::kHeadDim, Config::kChannelsFirst>;
  using KeyTile = TokenTile<Config::kKeys, Config::kHeadDim, Config::kChannelsFirst>;
  using ValueTile = TokenTile<Config::kKeys, Config::kValueDim, Config::kChannelsFirst>;
  static_assert(!Config::kGathers || kQueries == kListSpan);

  template <typename Params>
  struct Arguments {
    TensorMap query_maps[Config::kQueryTensors];
    TensorMap key_map;
    TensorMap value_map;
    Params params;
    Schedule schedule;

    explicit Arguments(const Params& all)
        : query_maps{QueryTile::map_of(all.query)},
          key_map(KeyTile::map_of(all.key, Config::kGathers ? all.layout.by_query.run : Config::kKeys)),
          value_map(ValueTile::map_of(all.value, Config::kGathers ? all.layout.by_query.run : Config::kKeys)),
          params(all),
          schedule(Walk::schedule(all)) {}
  };

  struct alignas(8) Step {
    int key;  ///< its first key or, when gathered, its offset in the block list
    TileFlags flags;
  };

  QueryTile queries[Config::kQueryStages][Config::kQueryTensors];
  KeyTile keys[Config::kKeyStages];
  ValueTile values[Config::kValueStages];
  std::conditional_t<Config::kHasStaging, Staging, char> staging[Block::kConsumerWarps];
  StepQueue<Step, Config::kKeys / kStrip> steps;
  SequenceCursor cursor;
  WorkQueue<> work_queue;
  Pipeline<Config::kQueryStages> query_pipeline;  ///< counts work tiles that have steps
  Pipeline<Config::kKeyStages> key_pipeline;      ///< counts steps, as `value_pipeline` does
  Pipeline<Config::kValueStages> value_pipeline;

  HEDDLE_DEVICE void init() {
    cursor = {};
    work_queue.init(Block::kConsumerWarps + kLoaders);
    steps.init(kLoaders - 1);
    query_pipeline.init(Block::kConsumerWarps);
    key_pipeline.init(Block::kConsumerWarps);
    value_pipeline.init(Block::kConsumerWarps);
  }

  /// Gives a consumer warp the place of its scores in step `number`.
  HEDDLE_DEVICE Place<false> place(const WorkTile& work, int query, Step step, uint32_t number) {
    return {work.sequence, work.head, query, step.key, step.flags, steps.strips(number)};
  }

  /// Returns whether the calling consumer's warpgroup sees any of a step. Under a layout, it waits for the step's keys.
  HEDDLE_DEVICE bool is_for_this_warpgroup(uint32_t number) {
    if constexpr (!Config::kGathers) return true;
    key_pipeline.wait(number);
    return (steps.step(number).flags & seen_by_half(warp_index() / kWarpgroupWarps)) != 0;
  }

  /// Lets go of a step that `is_for_this_warpgroup` has denied, and returns whether it was the work tile's last.
  HEDDLE_DEVICE bool skip(uint32_t number) {
    const bool is_last = (steps.step(number).flags & kLast) != 0;
    key_pipeline.release(number);
    value_pipeline.wait(number);  // A release before this wait could count toward the previous phase.
    value_pipeline.release(number);
    return is_last;
  }

  template <typename Params>
  HEDDLE_DEVICE void plan(const Arguments<Params>& arguments) {
    const Params& params = arguments.params;
    uint32_t work_count = 0;
    uint32_t query_count = 0;
    uint32_t step_count = 0;
    claim_items(Walk::items(params, arguments.schedule, cursor), params.work_counter, [&](Schedule::Item item) {
      WorkTile drafted = Walk::work(params, item);
      if (drafted.start >= drafted.sequence.query_length) return;
      drafted.load_index = query_count;
      if constexpr (Config::kDropout) drafted.dropout = dropout_stream(params, drafted.sequence, drafted.head);
      const WorkTile& work = work_queue.draft(work_count, drafted);

      // Under ALiBi the last keys come first, since a running maximum that keeps rising costs time.
      const Range tiles = Walk::candidates(params, work);
      constexpr int kStride = Config::kIsSloped ? -Config::kKeys : Config::kKeys;
      const bool has_steps = walk_tiles<Config::kGathers>(
          Config::kIsSloped ? Range{1 - tiles.end, 1 - tiles.begin} : tiles,
          [&](int tile) { return Walk::classify(params, work, tile * kStride); },
          [&](int tile, TileFlags flags) {
            const int key = tile * kStride;
            if constexpr (Config::kGathers) {
              copy_strips(steps.draft_strips(step_count), params.layout.by_query, work, work.head, key);
            }
            steps.push(step_count++, {key, flags});
            if ((flags & kFirst) != 0) work_queue.publish(work.number, WorkTile::Kind::kSteps);
          });
      if (!has_steps) work_queue.publish(work.number, WorkTile::Kind::kNoSteps);
      work_count = work.number + 1;
      query_count = work.load_index + (has_steps ? 1 : 0);
    });
    work_queue.stop(work_count);
  }

  /// Each of the spare warps loads one kind of tile.
  template <typename Params>
  HEDDLE_DEVICE void load(const Arguments<Params>& arguments, int loader) {
    uint32_t step_count = 0;
    work_queue.for_each([&](const WorkTile& work) {
      if (work.kind != WorkTile::Kind::kSteps) return;
      if (loader == kOfQueries) {
        if constexpr (Config::kQueryTensors == 2 && !Config::kChannelsFirst) prefetch_outputs(arguments.params, work);
        return load_queries(arguments.query_maps, work);
      }
      const auto load_each = [&](auto& tiles, auto& pipeline, const TensorMap& map) {
        const LocatedRows source = tiles[0].locate(map, keys_of(work.sequence, work.key_head));
        steps.load_each(step_count, pipeline, [&](uint32_t number) {
          return [&, number](uint32_t stage, Barrier& arrived) {
            load_tile(tiles[stage], arguments.params, map, source, number, arrived);
          };
        });
      };
      loader == kOfKeys ? load_each(keys, key_pipeline, arguments.key_map)
                        : load_each(values, value_pipeline, arguments.value_map);
    });
  }

 private:
  enum Loader : uint8_t { kOfQueries, kOfKeys, kOfValues, kLoaders };

  /// Prefetches the rows that the dQ kernel's consumers read for their preprocess.
  HEDDLE_DEVICE static void prefetch_outputs(const ForwardParams& params, const WorkTile& work) {
    const Sequence& sequence = work.sequence;
    const int end = smaller(work.start + kQueries, sequence.query_length);
#pragma unroll 1
    for (int query = work.start + Lane().index; query < end; query += kWarpSize) {
      const auto* row = params.output.row<uint16_t>(sequence.batch, work.head, sequence.query_offset + query);
      for (int column = 0; column < params.output.columns; column += kPanelColumns) prefetch_line(row + column);
    }
    __syncwarp();
  }

  HEDDLE_DEVICE void load_queries(const TensorMap* maps, const WorkTile& work) {
    const uint32_t stage = query_pipeline.acquire(work.load_index);
    if (!elect_one()) return;
    Barrier& arrived = query_pipeline.full_barrier(work.load_index);
    arrived.arrive_expecting(sizeof(queries[stage]));
#pragma unroll
    for (int i = 0; i < Config::kQueryTensors; ++i) {
      queries[stage][i].load(maps[i], queries_of(work.sequence, work.head), work.start, 0, arrived);
    }
  }

  template <typename Tokens>
  HEDDLE_DEVICE void load_tile(Tokens& tile, const ForwardParams& params, const TensorMap& map,
                               const LocatedRows& source, uint32_t number, Barrier& arrived) {
    arrived.arrive_expecting(sizeof(tile));
    if constexpr (Config::kGathers) {
      for_each_run(steps.strips(number), params.layout.by_query,
                   [&](int key, int tile_row) { tile.load(map, source, key, 0, arrived, tile_row); });
    } else {
      tile.load(map, source, steps.step(number).key, 0, arrived);
    }
  }
};

}  // namespace heddle::cuda::attention
