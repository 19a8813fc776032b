#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/row_block.cuh>
#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/hopper/query_sums.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>
#include <heddle/cuda/attention/hopper/work.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename V>
__global__ void __launch_bounds__(RowBlock::kThreads)
    convert_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule) {
  // Last rows first: the main kernel has left them in the cache.
  const RowBlock block = RowBlock::of_schedule(params, schedule, schedule.size() - 1 - block_index());
  __shared__ Staging staging[RowBlock::kThreads / kWarpSize];
  block.for_each_own_strip([&](int query) {
    const int64_t strip = row_strip(params.geometry, block.sequence, block.head, query);
    for (int channel = 0; channel < params.grad_query.columns; channel += kPanelColumns) {
      WarpSums::Values sums = warp_sums<V::kHeadDim>(params, strip, channel).read();
      sums.scale(params.scores.scale);
      store_query_rows<V>(sums, staging[warp_index()], params.grad_query, block.sequence, block.head, query, channel);
    }
  });
}

}  // namespace

void convert_query_sums(const BackwardParams& params, cudaStream_t stream) {
  with_general_variant<64, kMaxNarrowHeadDim>(params, [&]<typename V>() {
    using Plain = Variant<typename V::Element, V::kHeadDim, false, ScoreKind::kPlain, V::kChannelsFirst>;
    const Schedule schedule = RowBlock::schedule(params.geometry, params.geometry.key_matrices());
    launch("attention's dQ conversion", convert_kernel<Plain>, {schedule.size(), RowBlock::kThreads}, stream, params,
           schedule);
  });
}

}  // namespace heddle::cuda::attention
