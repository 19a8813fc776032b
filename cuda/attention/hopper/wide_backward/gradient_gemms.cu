// The second backward kernel of wide heads runs a region's part of three GEMMs: dK = dS^T Q, dV = P^T dO and dQ = dS K.
// A work tile is 128 tokens by 256 channels of one of those gradients.

#include <heddle/cuda/attention/hopper/backward/accumulators.cuh>
#include <heddle/cuda/attention/hopper/pipeline/persistent.cuh>
#include <heddle/cuda/attention/hopper/wide_backward/stored_scores.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kChannels = 256;
constexpr int kPanels = kChannels / kPanelColumns;

enum Gradient : uint8_t { kOfKey, kOfValue, kOfQuery, kGradients };

struct Gemm {
  TensorMap operand_b_map;
  void* scores;
  HeadsView result;  ///< empty when the gradient is not wanted
  float scale;
  bool resumes;   ///< An earlier region has left an accumulator.
  bool finishes;  ///< No later region adds to the accumulator.
};

struct GemmArguments {
  Gemm gemms[kGradients];
  BackwardParams params;
  Region region;
  int channel_tiles;
  Schedule schedule;  ///< Each head has the work tiles of all three gradients.
};

struct GradientTile : WorkTile {
  Gradient gradient;
  int channel;
};

template <typename T, bool kChannelsFirst>
class GemmBlock {
 public:
  using OperandB = TokenTile<kStepK, kChannels, kChannelsFirst>;

  HEDDLE_DEVICE void init() {
    stream_.init();
    work_queue_.init(WarpRoles<2>::kConsumerWarps);
  }

  HEDDLE_DEVICE void produce(const GemmArguments& arguments) {
    uint32_t work_count = 0;
    uint32_t step_count = 0;
    claim_items(arguments.schedule, arguments.params.work_counter, [&](Schedule::Item item) {
      const GradientTile drafted = tile_of(arguments, item);
      if (!exists(arguments, drafted)) return;
      const GradientTile& tile = work_queue_.draft(work_count, drafted);
      if (!stream_steps(arguments, tile, step_count)) {
        const Gemm& gemm = arguments.gemms[tile.gradient];
        if (gemm.resumes && !gemm.finishes) return;
        work_queue_.publish(tile.number, WorkTile::Kind::kNoSteps);
      }
      work_count = tile.number + 1;
    });
    work_queue_.stop(work_count);
  }

  HEDDLE_DEVICE void consume(const GemmArguments& arguments, int warp) {
    uint32_t step_count = 0;
    work_queue_.for_each([&](const GradientTile& tile) {
      Fragment<kChannels> accumulator{};
      if (tile.kind == WorkTile::Kind::kSteps) mainloop(tile, warp / kWarpgroupWarps, accumulator, step_count);
      epilogue(arguments, tile, warp, accumulator);
    });
  }

 private:
  struct Step {
    StoredSquare scores[2];  ///< operand A, one square for each warpgroup
    OperandB operand_b;
  };

  /// Work tiles alternate between the gradients. Within each, those that are longest under a causal mask come first.
  HEDDLE_DEVICE static GradientTile tile_of(const GemmArguments& arguments, Schedule::Item item) {
    const BackwardParams& params = arguments.params;
    const Region& region = arguments.region;
    const int batch_head = region.batch_heads.begin + item.batch_head;
    const int key_head = batch_head % params.key.heads;
    const int members = region.members.size();
    const int turn = item.tile / arguments.channel_tiles;
    const auto gradient = static_cast<Gradient>(turn % kGradients);
    const int rank = turn / kGradients;
    const int last_queries = (region.queries.end - 1) / kRegionTile * kRegionTile;
    return {{.sequence = params.geometry.sequence(batch_head / params.key.heads),
             .head = gradient == kOfQuery ? first_member(arguments, key_head) + (rank % members) : key_head,
             .key_head = key_head,
             .start = gradient == kOfQuery ? last_queries - (rank / members * kRegionTile)
                                           : region.keys.begin + (rank * kRegionTile)},
            gradient,
            item.tile % arguments.channel_tiles * kChannels};
  }

  /// Returns the region's first query head that reads a key head.
  HEDDLE_DEVICE static int first_member(const GemmArguments& arguments, int key_head) {
    return (key_head * arguments.params.geometry.heads_per_key_head) + arguments.region.members.begin;
  }

  HEDDLE_DEVICE static bool exists(const GemmArguments& arguments, const GradientTile& tile) {
    const Range tokens = tile.gradient == kOfQuery ? arguments.region.queries : arguments.region.keys;
    return tile.start >= tokens.begin && tile.start < smaller(tokens.end, length_of(tile)) &&
           tile.channel < arguments.gemms[tile.gradient].result.columns;
  }

  HEDDLE_DEVICE static int length_of(const GradientTile& tile) {
    return tile.gradient == kOfQuery ? tile.sequence.query_length : tile.sequence.key_rows;
  }

  /// Walks the stored tiles of a row, or those of a column for each query head. Returns whether there was any.
  HEDDLE_DEVICE bool stream_steps(const GemmArguments& arguments, const GradientTile& tile, uint32_t& step_count) {
    const BackwardParams& params = arguments.params;
    const Region& region = arguments.region;
    const Sequence& sequence = tile.sequence;
    const bool of_query = tile.gradient == kOfQuery;
    const int heads = of_query ? 1 : region.members.size();
    const Range streamed = of_query ? region.keys : region.queries;
    const int first_head = of_query ? tile.head : first_member(arguments, tile.head);
    // A candidate's low bits count the heads. With a division in each step, the producer would fall behind the GEMMs.
    const int head_bits = 32 - __clz(heads - 1);
    const auto head_of = [&](int index) { return first_head + (index & ((1 << head_bits) - 1)); };
    const auto token_of = [&](int index) { return streamed.begin + ((index >> head_bits) * kStepK); };
    const auto classify = [&](int index) -> TileFlags {
      if (head_of(index) >= first_head + heads) return 0;
      const int token = token_of(index) / kRegionTile * kRegionTile;
      return classify_stored(params, sequence, head_of(index), of_query ? tile.start : token,
                             of_query ? token : tile.start);
    };
    return walk_tiles({0, ceil_div(streamed.size(), kStepK) << head_bits}, classify, [&](int index, TileFlags flags) {
      if ((flags & kFirst) != 0) work_queue_.publish(tile.number, WorkTile::Kind::kSteps);
      stream_.push(step_count++, (flags & kLast) != 0, [&](Step& step, Barrier& arrived) {
        load(arguments, tile, head_of(index), token_of(index), step, arrived);
      });
    });
  }

  HEDDLE_DEVICE static void load(const GemmArguments& arguments, const GradientTile& tile, int head, int token,
                                 Step& step, Barrier& arrived) {
    const Gemm& gemm = arguments.gemms[tile.gradient];
    const Region& region = arguments.region;
    const Sequence& sequence = tile.sequence;
    const bool of_query = tile.gradient == kOfQuery;
#pragma unroll
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      const int own = tile.start + (warpgroup * kWarpgroupRows);
      const StoredSquare& square = stored_square(gemm.scores, arguments.params, region, sequence, head,
                                                 of_query ? own : token, of_query ? token : own);
      tma_load_bytes(&step.scores[warpgroup], &square, sizeof(square), arrived, evict_first());
    }
    step.operand_b.load(gemm.operand_b_map, of_query ? keys_of(sequence, tile.key_head) : queries_of(sequence, head),
                        token, tile.channel, arrived);
  }

  HEDDLE_DEVICE void mainloop(const GradientTile& tile, int warpgroup, Fragment<kChannels>& accumulator,
                              uint32_t& step_count) {
    const auto run = [&](auto scores_of) {
      stream_.mainloop(accumulator, step_count, [&](const Step& step) {
        start_accumulating_gemm<T, kStepK>(accumulator, scores_of(step.scores[warpgroup]), step.operand_b.channels());
      });
    };
    if (tile.gradient == kOfQuery) {
      run([](const auto& scores) { return rows_of(scores); });
    } else {
      run([](const auto& scores) { return columns_of(scores); });
    }
  }

  /// Adds what earlier regions have left, and then leaves the accumulator to the next region or writes the gradient.
  HEDDLE_DEVICE void epilogue(const GemmArguments& arguments, const GradientTile& tile, int warp,
                              Fragment<kChannels>& accumulator) {
    const Gemm& gemm = arguments.gemms[tile.gradient];
    const Sequence& sequence = tile.sequence;
    const int token = tile.start + (warp * kFragmentRows);
    AccumulatorPanel* const carried = carried_accumulator(arguments, tile, token);
    if (gemm.resumes && !gemm.finishes) {
      // A region adds to each number once, so the order of the additions is fixed.
      return AccumulatorPanel::add_atomically(carried, accumulator);
    }
    if (gemm.resumes) {
      accumulator.template for_each_part<kPanelColumns>(
          [&](AccumulatorPanel::Values& part, int panel) { carried[panel].add_to(part); });
    }
    if (!gemm.finishes) {
      return accumulator.template for_each_part<kPanelColumns>(
          [&](AccumulatorPanel::Values& part, int panel) { carried[panel].write(part); });
    }
    accumulator.scale(gemm.scale);
    const int offset = tile.gradient == kOfQuery ? sequence.query_offset : sequence.key_offset;
    store_tokens<T, kChannelsFirst>(accumulator, staging_[warp], gemm.result, sequence.batch, tile.head, offset + token,
                                    tile.channel, length_of(tile) - token);
  }

  /// `params.accumulators` holds the region's rows of dK, those of dV, and then all rows of dQ for each query head that
  /// reads the key head.
  HEDDLE_DEVICE static AccumulatorPanel* carried_accumulator(const GemmArguments& arguments, const GradientTile& tile,
                                                             int token) {
    const BackwardParams& params = arguments.params;
    const Geometry& geometry = params.geometry;
    const int64_t head_rows = ceil_div(geometry.max_queries, kRegionTile) * kRegionTile;
    const int64_t row = (tile.gradient * params.plan.regions.carried_keys(geometry)) + token +
                        (tile.gradient == kOfQuery ? tile.head % geometry.heads_per_key_head * head_rows
                                                   : -arguments.region.keys.begin);
    return reinterpret_cast<AccumulatorPanel*>(params.accumulators) +
           (row / kFragmentRows * arguments.channel_tiles * kPanels) + (tile.channel / kPanelColumns);
  }

  GemmPipeline<Step, 4> stream_;
  Staging staging_[WarpRoles<2>::kConsumerWarps];
  WorkQueue<GradientTile> work_queue_;
};

template <typename Block>
__global__ void __launch_bounds__(WarpRoles<2>::kThreads, 1)
    gradient_gemms_kernel(const __grid_constant__ GemmArguments arguments) {
  auto& block = shared_storage<Block>();
  if (thread_index() == 0) block.init();
  WarpRoles<2>::run([&] { block.produce(arguments); }, [&](int warp) { block.consume(arguments, warp); });
}

template <typename Block>
GemmArguments arguments_of(const BackwardParams& params, const Region& region) {
  const Geometry& geometry = params.geometry;
  const auto gemm = [&](void* scores, const HeadsView& operand_b, const HeadsView& result, float scale,
                        Gradient gradient) {
    const bool of_query = gradient == kOfQuery;
    return Gemm{.operand_b_map = Block::OperandB::map_of(operand_b),
                .scores = scores,
                .result = result,
                .scale = scale,
                .resumes = of_query ? region.keys.begin > 0 : region.queries.begin > 0 || region.members.begin > 0,
                .finishes = of_query ? region.keys.end == geometry.max_keys
                                     : region.queries.end == geometry.max_queries &&
                                           region.members.end == geometry.heads_per_key_head};
  };
  const float scale = params.scores.scale;
  const int channel_tiles = params.padded_head_dim() / kChannels;
  const int ranks = larger(ceil_div(region.keys.size(), kRegionTile),
                           region.members.size() * ceil_div(region.queries.size(), kRegionTile));
  const int batch_heads = region.batch_heads.size();
  const int tiles = ranks * kGradients * channel_tiles;
  return {
      .gemms = {gemm(params.grad_scores, params.query, params.grad_key, scale, kOfKey),
                gemm(params.probabilities, params.grad_output, params.grad_value, params.dropout.keep_scale, kOfValue),
                gemm(params.grad_scores, params.key, params.grad_query, scale, kOfQuery)},
      .params = params,
      .region = region,
      .channel_tiles = channel_tiles,
      .schedule = {batch_heads, tiles, {params.has_uneven_tiles() ? batch_heads : 1}},
  };
}

}  // namespace

void gradient_gemms(const BackwardParams& params, const Region& region, cudaStream_t stream) {
  with_16_bit_type(params.type, [&]<typename T>() {
    with_flag(params.channels_first, [&]<bool kChannelsFirst>() {
      using Block = GemmBlock<T, kChannelsFirst>;
      launch_persistent<Block>("attention's gradient GEMMs for wide heads", gradient_gemms_kernel<Block>,
                               WarpRoles<2>::kThreads, arguments_of<Block>(params, region), stream);
    });
  });
}

}  // namespace heddle::cuda::attention
