#pragma once

// The producer of kernels that hold a tile of queries and stream keys and values past it.

#include <heddle/cuda/attention/hopper/work.cuh>
#include <heddle/cuda/attention/scores.cuh>

namespace heddle::cuda::attention {

/// `Config` gives kHeadDim, kWarpgroups, kKeys (per step), kKeyStages, kQueryStages and kQueryTensors: 1 for the
/// queries alone, 2 for the output's gradient beside them.
template <typename Config>
struct KeyStream {
  static constexpr int kQueries = Config::kWarpgroups * kWarpgroupRows;
  using Block = Roles<Config::kWarpgroups>;
  using QueryTile = Tile<kQueries, Config::kHeadDim>;
  using KeyTile = Tile<Config::kKeys, Config::kHeadDim>;

  template <typename Params>
  struct Arguments {
    CUtensorMap query_maps[Config::kQueryTensors];
    CUtensorMap key_map;
    CUtensorMap value_map;
    Params params;
    Schedule schedule;

    explicit Arguments(const Params& all)
        : query_maps{tensor_map(all.query, kQueries)},
          key_map(tensor_map(all.key, Config::kKeys)),
          value_map(tensor_map(all.value, Config::kKeys)),
          params(all) {
      const Geometry& geometry = all.geometry;
      const int64_t key_bytes = int64_t{4} * geometry.max_keys * Config::kHeadDim / geometry.heads_per_key_head;
      schedule = Schedule::of(geometry.sequences * geometry.heads, ceil_div(geometry.max_queries, kQueries), key_bytes,
                              all.has_uneven_tiles());
    }
  };

  struct alignas(8) Step {
    int key;
    TileFlags flags;
  };

  QueryTile queries[Config::kQueryStages][Config::kQueryTensors];
  KeyTile keys[Config::kKeyStages];
  KeyTile values[Config::kKeyStages];
  Staging staging[Block::kConsumerWarps];
  Step steps[Config::kKeyStages];  ///< announced with the keys
  WorkQueue works;
  Ring<Config::kQueryStages> query_ring;  ///< counts works that have steps
  Ring<Config::kKeyStages> key_ring;      ///< counts steps
  Ring<Config::kKeyStages> value_ring;

  HEDDLE_DEVICE void init() {
    works.init(Block::kConsumerWarps);
    query_ring.init(Block::kConsumerWarps);
    key_ring.init(Block::kConsumerWarps);
    value_ring.init(Block::kConsumerWarps);
  }

  template <typename Params>
  HEDDLE_DEVICE void produce(const Arguments<Params>& arguments) {
    const Params& params = arguments.params;
    uint32_t work_count = 0;
    uint32_t query_count = 0;
    uint32_t step_count = 0;
    claim_items(arguments.schedule, params.work_counter, [&](Schedule::Item item) {
      const Sequence sequence = params.geometry.sequence(item.matrix / params.geometry.heads);
      const int head = item.matrix % params.geometry.heads;
      // Last queries first: under a causal mask they see the most keys.
      const int start = (arguments.schedule.tiles - 1 - item.tile) * kQueries;
      if (start >= sequence.query_length) return;
      const dropout::Stream bits = Config::kDropout ? dropout_stream(params, sequence, head) : dropout::Stream();
      const Work& work = works.draft(
          work_count, {.sequence = sequence, .head = head, .start = start, .load = query_count, .dropout = bits});

      const bool has_steps = walk_tiles(
          work.sequence.keys_seen_by({work.start, work.start + kQueries}).in_tiles(Config::kKeys),
          [&](int tile) {
            return classify_tile<kQueries, Config::kKeys>(params.scores.mask, work.sequence, work.head, work.start,
                                                          tile * Config::kKeys);
          },
          [&](int tile, TileFlags flags) {
            const int key_head = work.head / params.geometry.heads_per_key_head;
            const Step step{tile * Config::kKeys, flags};
            load_keys(arguments.key_map, work, key_head, step, step_count);
            if ((flags & kFirst) != 0) {
              works.publish(work_count, Work::Kind::kSteps);
              load_queries(arguments.query_maps, work, query_count++);
            }
            load_values(arguments.value_map, work, key_head, step, step_count++);
          });
      if (!has_steps) works.publish(work_count, Work::Kind::kNoSteps);
      ++work_count;
    });
    works.stop(work_count);
  }

 private:
  HEDDLE_DEVICE void load_queries(const CUtensorMap* maps, const Work& work, uint32_t number) {
    const uint32_t stage = query_ring.acquire(number);
    if (!elect_one()) return;
    Barrier& arrived = query_ring.filled(number);
    arrived.arrive_expecting(sizeof(queries[stage]));
#pragma unroll
    for (int i = 0; i < Config::kQueryTensors; ++i) {
      queries[stage][i].load(maps[i], work.sequence.batch, work.head, work.sequence.query_offset + work.start, arrived);
    }
  }

  HEDDLE_DEVICE void load_keys(const CUtensorMap& map, const Work& work, int head, Step step, uint32_t number) {
    const uint32_t stage = key_ring.acquire(number);
    if (!elect_one()) return;
    steps[stage] = step;
    key_ring.filled(number).arrive_expecting(sizeof(KeyTile));
    keys[stage].load(map, work.sequence.batch, head, work.sequence.key_offset + step.key, key_ring.filled(number));
  }

  HEDDLE_DEVICE void load_values(const CUtensorMap& map, const Work& work, int head, Step step, uint32_t number) {
    const uint32_t stage = value_ring.acquire(number);
    if (!elect_one()) return;
    value_ring.filled(number).arrive_expecting(sizeof(KeyTile));
    values[stage].load(map, work.sequence.batch, head, work.sequence.key_offset + step.key, value_ring.filled(number));
  }
};

}  // namespace heddle::cuda::attention
