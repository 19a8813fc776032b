#include <heddle/cuda/attention/common/row_block.cuh>
#include <heddle/cuda/attention/sm80/dq_accumulator.cuh>
#include <heddle/cuda/attention/sm80/steps.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention::sm80 {
namespace {

template <typename T>
__global__ void __launch_bounds__(RowBlock::kThreads)
    convert_dq_accumulator_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule,
                                  int head_dim) {
  constexpr int kChannels = 64;
  // The last rows go first, since the main backward kernel has left them in the L2 cache.
  const RowBlock block = RowBlock::of_schedule(params, schedule, schedule.size() - 1 - block_index());
  __shared__ Tile<T, kStrip, kChannels> staging[RowBlock::kThreads / kWarpSize];
  block.for_each_own_strip([&](int query) {
    for (int channel = 0; channel < params.grad_query.columns; channel += kChannels) {
      Fragment<kChannels> values;
      with_dq_accumulator(params, head_dim, block.sequence, block.head, query, channel, values,
                          [&](float& value, float accumulator) { value = accumulator * params.scores.scale; });
      staging[warp_index()].store(0, values,
                                  query_rows<T>(params.grad_query, block.sequence, block.head, query, channel));
    }
  });
}

}  // namespace

void convert_dq_accumulator(const BackwardParams& params, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    const Schedule schedule = RowBlock::schedule(params.geometry, params.geometry.batch_heads());
    launch("attention's dQ conversion", convert_dq_accumulator_kernel<T>, {schedule.size(), RowBlock::kThreads}, stream,
           params, schedule, params.padded_head_dim());
  });
}

}  // namespace heddle::cuda::attention::sm80
