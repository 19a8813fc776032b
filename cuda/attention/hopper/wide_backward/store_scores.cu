// The first backward kernel of wide heads stores P and dS of a region, a tile at a time, 64 queries to a warpgroup.

#include <heddle/cuda/attention/common/preprocess.cuh>
#include <heddle/cuda/attention/hopper/pipeline/persistent.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>
#include <heddle/cuda/attention/hopper/wide_backward/stored_scores.cuh>

namespace heddle::cuda::attention {
namespace {

struct ScoreArguments {
  TensorMap query_map;
  TensorMap grad_output_map;
  TensorMap key_map;
  TensorMap value_map;
  BackwardParams params;
  Region region;
  Range next_heads;  ///< the heads to preprocess meanwhile
  int key_tiles;
  Schedule schedule;  ///< over query heads
};

struct ScoreTile : WorkTile {
  int key;
  TileFlags flags;
};

template <typename V>
class ScoreBlock {
 public:
  using Operands = TokenTile<kRegionTile, kStepK, V::kChannelsFirst>;

  HEDDLE_DEVICE void init() {
    stream_.init();
    work_queue_.init(WarpRoles<2>::kConsumerWarps + 1);
  }

  /// Claims may turn out to be hidden tiles, so the planning warp runs ahead of the one that loads.
  HEDDLE_DEVICE void plan(const ScoreArguments& arguments) {
    uint32_t work_count = 0;
    claim_items(arguments.schedule, arguments.params.work_counter, [&](Schedule::Item item) {
      const ScoreTile tile = tile_of(arguments, item);
      if ((tile.flags & kVisible) == 0) return;
      work_queue_.draft(work_count, tile);
      work_queue_.publish(work_count++, WorkTile::Kind::kSteps);
    });
    work_queue_.stop(work_count);
  }

  HEDDLE_DEVICE void load_tiles(const ScoreArguments& arguments) {
    uint32_t step_count = 0;
    work_queue_.for_each([&](const ScoreTile& tile) {
      load(tile, arguments.query_map, arguments.key_map, arguments.params.key.columns, step_count);
      load(tile, arguments.grad_output_map, arguments.value_map, arguments.params.value.columns, step_count);
    });
  }

  HEDDLE_DEVICE void consume(const ScoreArguments& arguments, int warp) {
    const BackwardParams& params = arguments.params;
    uint32_t step_count = 0;
    work_queue_.for_each([&](const ScoreTile& tile) {
      const int query = tile.start + (warp * kFragmentRows);
      const LseDeltaByRow lse_delta(*lse_delta_of(params, tile.sequence, tile.head, query));
      Scores scores = multiply(warp, step_count);
      Scores gradients = multiply(warp, step_count);

      const Place<false> place{tile.sequence, tile.head, query, tile.key, tile.flags};
      const auto draws =
          draw_dropout<V, kRegionTile>(dropout_stream(params, tile.sequence, tile.head), params.dropout, place);
      differentiate_scores<V>(scores, gradients, params, place, lse_delta, draws, [] {});
      store(arguments, tile, warp, gradients, params.grad_scores);
      if (params.grad_value.data == nullptr) return;
      draws.drop(scores);
      store(arguments, tile, warp, scores, params.probabilities);
    });
    tma_wait_for_stores();  // The block's shared memory must outlast its last copy.
  }

 private:
  using T = typename V::Element;
  using Scores = Fragment<kRegionTile>;
  using Rows = Tile<kFragmentRows, kRegionTile>;

  /// A step has some channels of Q and K, or of dO and V.
  struct Step {
    Operands queries;
    Operands keys;
  };

  HEDDLE_DEVICE static ScoreTile tile_of(const ScoreArguments& arguments, Schedule::Item item) {
    const Geometry& geometry = arguments.params.geometry;
    const Region& region = arguments.region;
    const int batch_head = region.query_heads(geometry).begin + item.batch_head;
    const Sequence sequence = geometry.sequence(batch_head / geometry.heads);
    const int head = batch_head % geometry.heads;
    const int query = region.queries.begin + (item.tile / arguments.key_tiles * kRegionTile);
    const int key = region.keys.begin + (item.tile % arguments.key_tiles * kRegionTile);
    return {{.sequence = sequence, .head = head, .key_head = head / geometry.heads_per_key_head, .start = query},
            key,
            classify_stored(arguments.params, sequence, head, query, key)};
  }

  HEDDLE_DEVICE void load(const ScoreTile& tile, const TensorMap& query_map, const TensorMap& key_map, int channels,
                          uint32_t& step_count) {
    const Sequence& sequence = tile.sequence;
#pragma unroll 1
    for (int channel = 0; channel < channels; channel += kStepK) {
      stream_.push(step_count++, channel + kStepK >= channels, [&](Step& step, Barrier& arrived) {
        step.queries.load(query_map, queries_of(sequence, tile.head), tile.start, channel, arrived);
        step.keys.load(key_map, keys_of(sequence, tile.key_head), tile.key, channel, arrived);
      });
    }
  }

  HEDDLE_DEVICE Scores multiply(int warp, uint32_t& step_count) {
    Scores accumulator{};
    stream_.mainloop(accumulator, step_count, [&](const Step& step) {
      start_accumulating_gemm<T, kStepK>(accumulator, step.queries.tokens(warp / kWarpgroupWarps * kWarpgroupRows),
                                         step.keys.tokens());
    });
    return accumulator;
  }

  HEDDLE_DEVICE void store(const ScoreArguments& arguments, const ScoreTile& tile, int warp, const Scores& values,
                           void* target) {
    Rows& staging = staging_[warp];
    tma_wait_for_stores();
    staging.write(0, 0, pack<T>(values));
    fence_shared_for_async_proxy();
    __syncwarp();
    if (!elect_one()) return;
    const int query = tile.start + (warp * kFragmentRows);
    StoredSquare* const squares =
        &stored_square(target, arguments.params, arguments.region, tile.sequence, tile.head, query, tile.key);
#pragma unroll
    for (int panel = 0; panel < Rows::kPanels; ++panel) {
      tma_store_bytes(squares[panel].chunks[0][query % kWarpgroupRows], staging.chunks[panel],
                      sizeof(staging.chunks[0]));
    }
    tma_commit_stores();
  }

  GemmPipeline<Step, 6> stream_;
  Rows staging_[WarpRoles<2>::kConsumerWarps];
  WorkQueue<ScoreTile> work_queue_;
};

/// Runs the backward preprocess of the next region's heads, on two spare warps of each block.
template <typename V>
HEDDLE_DEVICE void preprocess_next_heads(const ScoreArguments& arguments, int warp) {
  const BackwardParams& params = arguments.params;
  constexpr int kParts = RowBlock::kStrips / RowBlock::kWarpStrips;
  const int blocks = RowBlock::per_head(params.geometry.max_queries);
  const int end = V::kChannelsFirst ? 0 : arguments.next_heads.end * blocks * kParts;
  int number = (arguments.next_heads.begin * blocks * kParts) + (2 * block_index()) + warp;
  for (; number < end; number += 2 * static_cast<int>(gridDim.x)) {
    const RowBlock block = RowBlock::of_head(params, number / kParts / blocks, number / kParts % blocks);
    if (block.is_empty()) continue;
    preprocess_strips<typename V::Element, false, /*kLanes=*/4>(params, block, number % kParts * RowBlock::kWarpStrips,
                                                                RowBlock::kWarpStrips, V::kHeadDim);
  }
}

template <typename V>
__global__ void __launch_bounds__(WarpRoles<2>::kThreads, 1)
    store_scores_kernel(const __grid_constant__ ScoreArguments arguments) {
  auto& block = shared_storage<ScoreBlock<V>>();
  if (thread_index() == 0) block.init();
  WarpRoles<2>::run(
      [&] { block.plan(arguments); }, [&](int warp) { block.consume(arguments, warp); },
      [&](int spare) { spare == 0 ? block.load_tiles(arguments) : preprocess_next_heads<V>(arguments, spare - 1); });
}

}  // namespace

void store_scores(const BackwardParams& params, const Region& region, Range next_heads, cudaStream_t stream) {
  const int key_tiles = ceil_div(region.keys.size(), kRegionTile);
  const int tiles = ceil_div(region.queries.size(), kRegionTile) * key_tiles;
  with_general_variant<kMaxHeadDim, kMaxHeadDim>(params, [&]<typename V>() {
    using Operands = typename ScoreBlock<V>::Operands;
    const ScoreArguments arguments{
        .query_map = Operands::map_of(params.query),
        .grad_output_map = Operands::map_of(params.grad_output),
        .key_map = Operands::map_of(params.key),
        .value_map = Operands::map_of(params.value),
        .params = params,
        .region = region,
        .next_heads = next_heads,
        .key_tiles = key_tiles,
        .schedule = {region.query_heads(params.geometry).size(), tiles},
    };
    launch_persistent<ScoreBlock<V>>("attention's P and dS kernel for wide heads", store_scores_kernel<V>,
                                     WarpRoles<2>::kThreads, arguments, stream);
  });
}

}  // namespace heddle::cuda::attention
