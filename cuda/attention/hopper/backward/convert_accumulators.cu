// The kernel that ends an atomic backward pass. It rounds the float32 accumulators into the gradients.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/row_block.cuh>
#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/hopper/backward/accumulators.cuh>
#include <heddle/cuda/attention/hopper/pipeline/work_queue.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename V>
HEDDLE_DEVICE void convert_dq(const BackwardParams& params, const RowBlock& block, Staging& staging) {
  block.for_each_own_strip([&](int query) {
    const int64_t strip = row_strip(params.geometry, block.sequence, block.head, query);
    for (int channel = 0; channel < params.grad_query.columns; channel += kPanelColumns) {
      AccumulatorPanel::Values grad_queries = dq_accumulator_panel<V::kHeadDim>(params, strip, channel).read();
      grad_queries.scale(params.scores.scale);
      store_query_rows<V>(grad_queries, staging, params.grad_query, block.sequence, block.head, query, channel);
    }
  });
}

/// Converts dK and dV of the `number`-th strip of keys, counted through all key heads.
template <typename V>
HEDDLE_DEVICE void convert_dkv(const BackwardParams& params, int number, Staging& staging) {
  const int strips = ceil_div(params.geometry.max_keys, kStrip);
  const int key = number % strips * kStrip;
  const int head = number / strips % params.key.heads;
  const int batch = number / strips / params.key.heads;
  if (batch >= params.geometry.sequences) return;
  for (const bool of_values : {false, true}) {
    const HeadsView& tensor = of_values ? params.grad_value : params.grad_key;
    const AccumulatorPanel* panel = dkv_accumulator_panels<V::kHeadDim>(params, batch, head, key, of_values);
    for (int channel = 0; channel < tensor.columns; channel += kPanelColumns, ++panel) {
      store_tokens<typename V::Element, false>(panel->read(), staging, tensor, batch, head, key, channel,
                                               params.geometry.max_keys - key);
    }
  }
}

constexpr int kWarps = RowBlock::kThreads / kWarpSize;

/// The first `key_blocks` blocks take dK and dV.
template <typename V>
__global__ void __launch_bounds__(RowBlock::kThreads)
    convert_accumulators_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule,
                                int key_blocks) {
  __shared__ Staging staging[kWarps];
  Staging& own = staging[warp_index()];
  if (block_index() < key_blocks) return convert_dkv<V>(params, (block_index() * kWarps) + warp_index(), own);
  // The last rows go first, since the main backward kernel has left them in the L2 cache.
  convert_dq<V>(params, RowBlock::of_schedule(params, schedule, static_cast<int>(gridDim.x) - 1 - block_index()), own);
}

}  // namespace

void convert_accumulators(const BackwardParams& params, cudaStream_t stream) {
  const Geometry& geometry = params.geometry;
  const Schedule schedule = RowBlock::schedule(geometry, geometry.batch_heads());
  const int key_blocks =
      params.plan.splits_heads ? ceil_div(geometry.batch_key_heads() * ceil_div(geometry.max_keys, kStrip), kWarps) : 0;
  const auto run = [&]<typename V>() {
    using Plain = Variant<typename V::Element, V::kHeadDim, false, ScoreKind::kPlain, V::kChannelsFirst>;
    launch("attention's conversion of gradients", convert_accumulators_kernel<Plain>,
           {key_blocks + schedule.size(), RowBlock::kThreads}, stream, params, schedule, key_blocks);
  };
  params.plan.head_dim == kLatentHeadDim ? with_latent_variant(params, run)
                                         : with_general_variant<64, 128>(params, run);
}

}  // namespace heddle::cuda::attention
