// The gradient of a float mask. A block owns one tile of it, recomputes dS for every tile of scores that the mask is
// broadcast to, and writes the sum once: no atomics, and no buffer the size of the scores.

#include <heddle/cuda/attention/hopper/backward.h>
#include <heddle/cuda/attention/hopper/work.cuh>
#include <heddle/cuda/attention/score_gradients.cuh>
#include <heddle/cuda/attention/variant.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kSide = kMaskTile;
constexpr int kStrips = kSide / kStrip;
constexpr int kMaxChannels = 128;  ///< of one load
static_assert(kSide == kWarpgroupRows);

struct BiasArguments {
  CUtensorMap query_map;
  CUtensorMap grad_output_map;
  CUtensorMap key_map;
  CUtensorMap value_map;
  BackwardParams params;
};

/// One stage is enough: several blocks share a processor and hide each other's loads. Wider heads pass through it in
/// parts.
template <typename V>
struct BiasStorage {
  using Operands = TokenTile<kSide, V::kHeadDim, V::kChannelsFirst>;

  Operands queries;
  Operands grad_outputs;
  Operands keys;
  Operands values;
  Barrier arrived;
};

/// Bit `kStrips * row + column` says whether the layout keeps that 16 x 16 part of a tile.
HEDDLE_DEVICE uint32_t kept_strips(const Layout& layout, int batch, int head, int query, int key) {
  if (layout.is_dense()) return kAllLanes;
  const int part = lane_index() % (kStrips * kStrips);
  return __ballot_sync(kAllLanes,
                       layout.keeps(batch, head, query + (part / kStrips * kStrip), key + (part % kStrips * kStrip)));
}

template <typename V>
HEDDLE_DEVICE void load_operands(const BiasArguments& arguments, BiasStorage<V>& storage, const Place<false>& place,
                                 int channel) {
  // Orders the last products' reads, and the barrier's initialization, before these loads.
  __syncthreads();
  if (thread_index() == 0) {
    const int batch = place.sequence.batch;
    const int key_head = place.head / arguments.params.geometry.heads_per_key_head;
    storage.arrived.arrive_expecting(4 * sizeof(storage.queries));
    storage.queries.load(arguments.query_map, batch, place.head, place.query, channel, storage.arrived);
    storage.grad_outputs.load(arguments.grad_output_map, batch, place.head, place.query, channel, storage.arrived);
    storage.keys.load(arguments.key_map, batch, key_head, place.key, channel, storage.arrived);
    storage.values.load(arguments.value_map, batch, key_head, place.key, channel, storage.arrived);
  }
  __syncwarp();
}

/// dS for the tile of scores at `place`. `parity` is that of the barrier's next phase.
template <typename V>
HEDDLE_DEVICE Fragment<kSide> tile_gradients(const BiasArguments& arguments, BiasStorage<V>& storage,
                                             const Place<false>& place, uint32_t& parity) {
  using T = typename V::Element;
  const BackwardParams& params = arguments.params;
  load_operands(arguments, storage, place, 0);
  const TermsByRow terms(*row_terms(params, place.sequence, place.head, place.query));
  const auto draws = draw_dropout<V, kSide>(dropout_stream(params, place.sequence, place.head), params.dropout, place);

  Fragment<kSide> scores{};
  Fragment<kSide> gradients{};
  for (int channel = V::kHeadDim;; channel += V::kHeadDim) {
    storage.arrived.wait(parity);
    parity ^= 1U;
    start_accumulating<T, V::kHeadDim>(scores, storage.queries.tokens(), storage.keys.tokens());
    start_accumulating<T, V::kHeadDim>(gradients, storage.grad_outputs.tokens(), storage.values.tokens());
    finish_products<0>(scores, gradients);
    if (V::kHeadDim < kMaxChannels || channel >= larger(params.query.columns, params.value.columns)) break;
    load_operands(arguments, storage, place, channel);
  }
  // The bias is added after the soft cap.
  differentiate_scores<V, /*kThroughSoftcap=*/false>(scores, gradients, params, place, terms, draws, [] {});
  return gradients;
}

template <typename Out>
HEDDLE_DEVICE void store_tile(Fragment<kSide>& sums, const HeadsView& tensor, int batch, int head, int query, int key) {
  const Lane lane;
  sums.for_each([&](float& sum, int group, int half, int odd) {
    const int row = query + lane.row(half);
    const int column = key + lane.column(group, odd);
    if (row < tensor.rows && column < tensor.columns) tensor.row<Out>(batch, head, row)[column] = static_cast<Out>(sum);
  });
}

template <typename V>
__global__ void __launch_bounds__(kWarpgroupSize)
    bias_gradient_kernel(const __grid_constant__ BiasArguments arguments) {
  const BackwardParams& params = arguments.params;
  const Geometry& geometry = params.geometry;
  const HeadsView& bias = params.scores.bias;
  auto& storage = shared_storage<BiasStorage<V>>();
  if (thread_index() == 0) storage.arrived.init(1);
  fence_for_async_readers();

  // Along each axis the block covers its own index, or all of them where the bias broadcasts.
  int number = block_index();
  const auto covered = [&](int bias_size, int full_size, int step) {
    const int count = ceil_div(bias_size, step);
    const int own = number % count * step;
    number /= count;
    return Range{own, bias_size == 1 ? full_size : own + 1};
  };
  const int key = covered(bias.columns, geometry.max_keys, kSide).begin;
  const Range queries = covered(bias.rows, geometry.max_queries, kSide);
  const Range heads = covered(bias.heads, geometry.heads, 1);
  const Range batch = covered(bias.batch, geometry.sequences, 1);
  const int warp_row = warp_index() * kFragmentRows;

  Fragment<kSide> sums{};
  uint32_t parity = 0;
  for (int index = batch.begin; index < batch.end; ++index) {
    const Sequence sequence = geometry.sequence(index);
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int query = queries.begin; query < queries.end; query += kSide) {
        if (!sequence.sees_any({query, query + kSide}, {key, key + kSide})) continue;
        const TileFlags flags = classify_tile<kSide, kSide>(params.scores.mask, sequence, head, query, key);
        if ((flags & kVisible) == 0) continue;
        const uint32_t kept = kept_strips(params.layout, index, head, query, key);
        if (kept == 0) continue;
        const auto gradients =
            tile_gradients<V>(arguments, storage, {sequence, head, query + warp_row, key, flags}, parity);
        sums.for_each([&](float& sum, int group, int half, int odd) {
          if ((kept & (1U << ((warp_index() * kStrips) + (group / 2)))) != 0) sum += gradients.at(group, half, odd);
        });
      }
    }
  }
  if (params.grad_bias_is_float32) {
    store_tile<float>(sums, params.grad_bias, batch.begin, heads.begin, queries.begin + warp_row, key);
  } else {
    store_tile<typename V::Element>(sums, params.grad_bias, batch.begin, heads.begin, queries.begin + warp_row, key);
  }
}

}  // namespace

void bias_gradient(const BackwardParams& params, cudaStream_t stream) {
  const HeadsView& bias = params.scores.bias;
  const int64_t tiles = int64_t{bias.batch} * bias.heads * ceil_div(bias.rows, kSide) * ceil_div(bias.columns, kSide);
  with_general_variant<64, kMaxChannels>(params, [&]<typename V>() {
    using Operands = typename BiasStorage<V>::Operands;
    const BiasArguments arguments{
        .query_map = Operands::map_of(params.query),
        .grad_output_map = Operands::map_of(params.grad_output),
        .key_map = Operands::map_of(params.key),
        .value_map = Operands::map_of(params.value),
        .params = params,
    };
    launch("attention's bias gradient", bias_gradient_kernel<V>,
           {.blocks = tiles, .threads = kWarpgroupSize, .shared_bytes = sizeof(BiasStorage<V>)}, stream, arguments);
  });
}

}  // namespace heddle::cuda::attention
