#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/hopper/query_sums.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>
#include <heddle/cuda/attention/hopper/work.cuh>
#include <heddle/cuda/attention/row_block.cuh>
#include <heddle/cuda/attention/score_gradients.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename V>
__global__ void __launch_bounds__(kWarpgroupSize) convert_kernel(const __grid_constant__ BackwardParams params) {
  // Last rows first: the main kernel has left them in the cache.
  const RowBlock block(params.geometry, static_cast<int>(gridDim.x) - 1 - block_index());
  if (block.start >= block.sequence.query_length) return;
  __shared__ Staging staging[kWarpgroupWarps];
  const int warp = thread_index() / kWarpSize;
  const int64_t strip = row_strip(params.geometry, block.sequence, block.head, block.warp_start());
  for (int channel = 0; channel < params.grad_query.columns; channel += kPanelColumns) {
    WarpSums::Values sums{};
    warp_sums<V::kHeadDim>(params, strip, channel).add_to(sums);
    sums.scale(params.scores.scale);
    store_query_rows<V>(sums, staging[warp], params.grad_query, block.sequence, block.head, block.warp_start(),
                        channel);
  }
}

}  // namespace

void convert_query_sums(const BackwardParams& params, cudaStream_t stream) {
  with_general_variant<64, kMaxNarrowHeadDim>(params, [&]<typename V>() {
    using Plain = Variant<typename V::Element, V::kHeadDim, false, ScoreKind::kPlain, V::kChannelsFirst>;
    launch("attention's dQ conversion", convert_kernel<Plain>, RowBlock::grid(params.geometry), stream, params);
  });
}

}  // namespace heddle::cuda::attention
