// Runs the backward preprocess on its own, ahead of the main backward kernel.
#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/attention/common/preprocess.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename T>
__global__ void __launch_bounds__(RowBlock::kThreads)
    backward_preprocess_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule, int head_dim,
                               int counters) {
  if (block_index() == 0) {
    if (thread_index() == 0) *params.work_counter = 0;
    for (int i = thread_index(); i < counters; i += RowBlock::kThreads) progress_counters(params)[i] = 0;
  }
  // The accumulators of dK and dV, if the plan has any.
  auto* const of_keys =
      reinterpret_cast<float4*>(params.accumulators + params.plan.accumulator_floats) - (params.plan.key_floats / 4);
  for (int64_t i = (int64_t{block_index()} * RowBlock::kThreads) + thread_index(); i < params.plan.key_floats / 4;
       i += int64_t{gridDim.x} * RowBlock::kThreads) {
    of_keys[i] = {};
  }
  const RowBlock block = RowBlock::of_schedule(params, schedule, block_index());
  if (block.is_empty()) return;
  const int first = warp_index() * RowBlock::kWarpStrips;
  if (sizeof(T) == 2 && params.channels_first) {
    preprocess_strips<T, sizeof(T) == 2, /*kLanes=*/8>(params, block, first, RowBlock::kWarpStrips, head_dim);
  } else {
    preprocess_strips<T, false, /*kLanes=*/8>(params, block, first, RowBlock::kWarpStrips, head_dim);
  }
}

}  // namespace

void backward_preprocess(const BackwardParams& params, int batch_heads, int counters, cudaStream_t stream) {
  const Schedule schedule = RowBlock::schedule(params.geometry, batch_heads);
  with_float_type(params.type, [&]<typename T>() {
    launch("attention's backward preprocess", backward_preprocess_kernel<T>, {schedule.size(), RowBlock::kThreads},
           stream, params, schedule, params.plan.head_dim, counters);
  });
}

}  // namespace heddle::cuda::attention
