#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/row_block.cuh>
#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/hopper/backward/dq_accumulator.cuh>
#include <heddle/cuda/attention/hopper/pipeline/work_queue.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename V>
__global__ void __launch_bounds__(RowBlock::kThreads)
    convert_dq_accumulator_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule) {
  // The last rows go first, since the main backward kernel has left them in the L2 cache.
  const RowBlock block = RowBlock::of_schedule(params, schedule, schedule.size() - 1 - block_index());
  __shared__ Staging staging[RowBlock::kThreads / kWarpSize];
  block.for_each_own_strip([&](int query) {
    const int64_t strip = row_strip(params.geometry, block.sequence, block.head, query);
    for (int channel = 0; channel < params.grad_query.columns; channel += kPanelColumns) {
      AccumulatorPanel::Values grad_queries = dq_accumulator_panel<V::kHeadDim>(params, strip, channel).read();
      grad_queries.scale(params.scores.scale);
      store_query_rows<V>(grad_queries, staging[warp_index()], params.grad_query, block.sequence, block.head, query,
                          channel);
    }
  });
}

}  // namespace

void convert_dq_accumulator(const BackwardParams& params, cudaStream_t stream) {
  const auto run = [&]<typename V>() {
    using Plain = Variant<typename V::Element, V::kHeadDim, false, ScoreKind::kPlain, V::kChannelsFirst>;
    const Schedule schedule = RowBlock::schedule(params.geometry, params.geometry.batch_key_heads());
    launch("attention's dQ conversion", convert_dq_accumulator_kernel<Plain>, {schedule.size(), RowBlock::kThreads},
           stream, params, schedule);
  };
  params.plan.head_dim == kLatentHeadDim ? with_latent_variant(params, run)
                                         : with_general_variant<64, 128>(params, run);
}

}  // namespace heddle::cuda::attention
