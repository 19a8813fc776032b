// The second backward kernel of wide heads: a region's part of dK = dS^T Q, dV = P^T dO and dQ = dS K. A work is 128
// tokens by 256 channels of one of them.

#include <heddle/cuda/attention/hopper/query_sums.cuh>
#include <heddle/cuda/attention/hopper/stored_scores.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kChannels = 256;
constexpr int kPanels = kChannels / kPanelColumns;

enum Gradient : uint8_t { kOfKey, kOfValue, kOfQuery, kGradients };

struct Product {
  CUtensorMap factor_map;
  void* scores;
  HeadsView result;  ///< empty when nobody needs it
  float scale;
  bool resumes;   ///< an earlier region has left sums
  bool finishes;  ///< no later region adds to them
};

struct ProductArguments {
  Product products[kGradients];
  BackwardParams params;
  Region region;
  int channel_tiles;
  Schedule schedule;  ///< a tile is one of a matrix's works
};

struct GradientTile : Work {
  Gradient gradient;
  int channel;
};

template <typename T, bool kChannelsFirst>
class ProductBlock {
 public:
  using Factor = TokenTile<kStepTerms, kChannels, kChannelsFirst>;

  HEDDLE_DEVICE void init() {
    stream_.init();
    works_.init(Roles<2>::kConsumerWarps);
  }

  HEDDLE_DEVICE void produce(const ProductArguments& arguments) {
    uint32_t work_count = 0;
    uint32_t step_count = 0;
    claim_items(arguments.schedule, arguments.params.work_counter, [&](Schedule::Item item) {
      const GradientTile drafted = tile_of(arguments, item);
      if (!exists(arguments, drafted)) return;
      const GradientTile& tile = works_.draft(work_count, drafted);
      if (!stream_steps(arguments, tile, step_count)) {
        const Product& product = arguments.products[tile.gradient];
        if (product.resumes && !product.finishes) return;
        works_.publish(tile.number, Work::Kind::kNoSteps);
      }
      work_count = tile.number + 1;
    });
    works_.stop(work_count);
  }

  HEDDLE_DEVICE void consume(const ProductArguments& arguments, int warp) {
    uint32_t step_count = 0;
    works_.for_each([&](const GradientTile& tile) {
      Fragment<kChannels> sum{};
      if (tile.kind == Work::Kind::kSteps) multiply(tile, warp / kWarpgroupWarps, sum, step_count);
      deliver(arguments, tile, warp, sum);
    });
  }

 private:
  struct Step {
    StoredSquare scores[2];  ///< one for each warpgroup
    Factor factor;
  };

  /// The gradients take turns, each with the tiles first that are longest under a causal mask.
  HEDDLE_DEVICE static GradientTile tile_of(const ProductArguments& arguments, Schedule::Item item) {
    const BackwardParams& params = arguments.params;
    const Region& region = arguments.region;
    const int matrix = region.matrices.begin + item.matrix;
    const int key_head = matrix % params.key.heads;
    const int group = params.geometry.heads_per_key_head;
    const int turn = item.tile / arguments.channel_tiles;
    const auto gradient = static_cast<Gradient>(turn % kGradients);
    const int rank = turn / kGradients;
    const int last_queries = (region.queries.end - 1) / kRegionTile * kRegionTile;
    return {{.sequence = params.geometry.sequence(matrix / params.key.heads),
             .head = gradient == kOfQuery ? (key_head * group) + (rank % group) : key_head,
             .key_head = key_head,
             .start = gradient == kOfQuery ? last_queries - (rank / group * kRegionTile)
                                           : region.keys.begin + (rank * kRegionTile)},
            gradient,
            item.tile % arguments.channel_tiles * kChannels};
  }

  HEDDLE_DEVICE static bool exists(const ProductArguments& arguments, const GradientTile& tile) {
    const Range tokens = tile.gradient == kOfQuery ? arguments.region.queries : arguments.region.keys;
    return tile.start >= tokens.begin && tile.start < smaller(tokens.end, length_of(tile)) &&
           tile.channel < arguments.products[tile.gradient].result.columns;
  }

  HEDDLE_DEVICE static int length_of(const GradientTile& tile) {
    return tile.gradient == kOfQuery ? tile.sequence.query_length : tile.sequence.key_rows;
  }

  /// Walks the stored tiles of a row, or those of a column for each query head. Returns whether there was any.
  HEDDLE_DEVICE bool stream_steps(const ProductArguments& arguments, const GradientTile& tile, uint32_t& step_count) {
    const BackwardParams& params = arguments.params;
    const Region& region = arguments.region;
    const Sequence& sequence = tile.sequence;
    const bool of_query = tile.gradient == kOfQuery;
    const int heads = of_query ? 1 : params.geometry.heads_per_key_head;
    const Range streamed = of_query ? region.keys : region.queries;
    const auto head_of = [&](int index) { return (tile.head * heads) + (index % heads); };
    const auto token_of = [&](int index) { return streamed.begin + (index / heads * kStepTerms); };
    const auto classify = [&](int index) {
      const int token = token_of(index) / kRegionTile * kRegionTile;
      return classify_stored(params, sequence, head_of(index), of_query ? tile.start : token,
                             of_query ? token : tile.start);
    };
    return walk_tiles({0, heads * ceil_div(streamed.size(), kStepTerms)}, classify, [&](int index, TileFlags flags) {
      if ((flags & kFirst) != 0) works_.publish(tile.number, Work::Kind::kSteps);
      stream_.push(step_count++, (flags & kLast) != 0, [&](Step& step, Barrier& arrived) {
        load(arguments, tile, head_of(index), token_of(index), step, arrived);
      });
    });
  }

  HEDDLE_DEVICE static void load(const ProductArguments& arguments, const GradientTile& tile, int head, int token,
                                 Step& step, Barrier& arrived) {
    const Product& product = arguments.products[tile.gradient];
    const Region& region = arguments.region;
    const Sequence& sequence = tile.sequence;
    const bool of_query = tile.gradient == kOfQuery;
#pragma unroll
    for (int warpgroup = 0; warpgroup < 2; ++warpgroup) {
      const int own = tile.start + (warpgroup * kWarpgroupRows);
      const StoredSquare& square = stored_square(product.scores, arguments.params, region, sequence, head,
                                                 of_query ? own : token, of_query ? token : own);
      load_bytes(&step.scores[warpgroup], &square, sizeof(square), arrived, evict_first());
    }
    step.factor.load(product.factor_map, sequence.batch, of_query ? tile.key_head : head,
                     (of_query ? sequence.key_offset : sequence.query_offset) + token, tile.channel, arrived);
  }

  HEDDLE_DEVICE void multiply(const GradientTile& tile, int warpgroup, Fragment<kChannels>& sum, uint32_t& step_count) {
    const auto run = [&](auto scores_of) {
      stream_.multiply(sum, step_count, [&](const Step& step) {
        start_accumulating<T, kStepTerms>(sum, scores_of(step.scores[warpgroup]), step.factor.channels());
      });
    };
    if (tile.gradient == kOfQuery) {
      run([](const auto& scores) { return rows_of(scores); });
    } else {
      run([](const auto& scores) { return columns_of(scores); });
    }
  }

  /// Adds what earlier regions have left, and leaves the sum to the next or writes the gradient.
  HEDDLE_DEVICE void deliver(const ProductArguments& arguments, const GradientTile& tile, int warp,
                             Fragment<kChannels>& sum) {
    const Product& product = arguments.products[tile.gradient];
    const Sequence& sequence = tile.sequence;
    const int token = tile.start + (warp * kFragmentRows);
    WarpSums* const carried = carried_sums(arguments, tile, token);
    if (product.resumes) {
      sum.template for_each_part<kPanelColumns>(
          [&](WarpSums::Values& part, int panel) { carried[panel].add_to(part); });
    }
    if (!product.finishes) {
      return sum.template for_each_part<kPanelColumns>(
          [&](WarpSums::Values& part, int panel) { carried[panel].write(part); });
    }
    sum.scale(product.scale);
    const int offset = tile.gradient == kOfQuery ? sequence.query_offset : sequence.key_offset;
    store_tokens<T, kChannelsFirst>(sum, staging_[warp], product.result, sequence.batch, tile.head, offset + token,
                                    tile.channel, length_of(tile) - token);
  }

  /// `sums` holds the region's rows of dK, those of dV, and then all rows of dQ for each head of the matrix.
  HEDDLE_DEVICE static WarpSums* carried_sums(const ProductArguments& arguments, const GradientTile& tile, int token) {
    const BackwardParams& params = arguments.params;
    const Geometry& geometry = params.geometry;
    const int64_t head_rows = ceil_div(geometry.max_queries, kRegionTile) * kRegionTile;
    const int64_t row = (tile.gradient * params.plan.regions.carried_keys(geometry)) + token +
                        (tile.gradient == kOfQuery ? tile.head % geometry.heads_per_key_head * head_rows
                                                   : -arguments.region.keys.begin);
    return reinterpret_cast<WarpSums*>(params.sums) + (row / kFragmentRows * arguments.channel_tiles * kPanels) +
           (tile.channel / kPanelColumns);
  }

  ProductStream<Step, 4> stream_;
  Staging staging_[Roles<2>::kConsumerWarps];
  WorkQueue<GradientTile> works_;
};

template <typename Block>
__global__ void __launch_bounds__(Roles<2>::kThreads, 1)
    multiply_stored_scores_kernel(const __grid_constant__ ProductArguments arguments) {
  auto& block = shared_storage<Block>();
  if (thread_index() == 0) block.init();
  Roles<2>::run([&] { block.produce(arguments); }, [&](int warp) { block.consume(arguments, warp); });
}

template <typename Block>
ProductArguments arguments_of(const BackwardParams& params, const Region& region) {
  const Geometry& geometry = params.geometry;
  const auto product = [&](void* scores, const HeadsView& factor, const HeadsView& result, float scale, Range summed,
                           int length) {
    return Product{.factor_map = Block::Factor::map_of(factor),
                   .scores = scores,
                   .result = result,
                   .scale = scale,
                   .resumes = summed.begin > 0,
                   .finishes = summed.end == length};
  };
  const float scale = params.scores.scale;
  const int channel_tiles = params.padded_head_dim() / kChannels;
  const int ranks = larger(ceil_div(region.keys.size(), kRegionTile),
                           geometry.heads_per_key_head * ceil_div(region.queries.size(), kRegionTile));
  const int matrices = region.matrices.size();
  const int tiles = ranks * kGradients * channel_tiles;
  return {
      .products = {product(params.grad_scores, params.query, params.grad_key, scale, region.queries,
                           geometry.max_queries),
                   product(params.weights, params.grad_output, params.grad_value, params.dropout.keep_scale,
                           region.queries, geometry.max_queries),
                   product(params.grad_scores, params.key, params.grad_query, scale, region.keys, geometry.max_keys)},
      .params = params,
      .region = region,
      .channel_tiles = channel_tiles,
      .schedule = {matrices, tiles, {params.has_uneven_tiles() ? matrices : 1}},
  };
}

}  // namespace

void multiply_stored_scores(const BackwardParams& params, const Region& region, cudaStream_t stream) {
  with_16_bit_type(params.type, [&]<typename T>() {
    with_flag(params.channels_first, [&]<bool kChannelsFirst>() {
      using Block = ProductBlock<T, kChannelsFirst>;
      launch_persistent<Block>("attention's products of stored scores", multiply_stored_scores_kernel<Block>,
                               Roles<2>::kThreads, arguments_of<Block>(params, region), stream);
    });
  });
}

}  // namespace heddle::cuda::attention
