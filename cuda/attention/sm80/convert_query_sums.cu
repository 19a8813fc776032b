#include <heddle/cuda/attention/row_block.cuh>
#include <heddle/cuda/attention/sm80/query_sums.cuh>
#include <heddle/cuda/attention/sm80/steps.cuh>

namespace heddle::cuda::attention::sm80 {
namespace {

template <typename T>
__global__ void __launch_bounds__(RowBlock::kThreads)
    convert_kernel(const __grid_constant__ BackwardParams params, int head_dim) {
  constexpr int kChannels = 64;
  // Last rows first: the main kernel has left them in the cache.
  const RowBlock block(params.geometry, static_cast<int>(gridDim.x) - 1 - block_index());
  if (block.start >= block.sequence.query_length) return;
  __shared__ Tile<T, RowBlock::kRows, kChannels> staging;
  for (int channel = 0; channel < params.grad_query.columns; channel += kChannels) {
    Fragment<kChannels> values;
    with_query_sums(params, head_dim, block.sequence, block.head, block.warp_start(), channel, values,
                    [&](float& value, float sum) { value = sum * params.scores.scale; });
    staging.store(block.warp_start() - block.start, values,
                  query_rows<T>(params.grad_query, block.sequence, block.head, block.warp_start(), channel));
  }
}

}  // namespace

void convert_query_sums(const BackwardParams& params, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    launch("attention's dQ conversion", convert_kernel<T>, RowBlock::grid(params.geometry), stream, params,
           params.padded_head_dim());
  });
}

}  // namespace heddle::cuda::attention::sm80
