#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/attention/common/preprocess.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename T>
__global__ void __launch_bounds__(RowBlock::kThreads)
    prepare_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule, int head_dim, int counters) {
  if (block_index() == 0) {
    if (thread_index() == 0) *params.work_counter = 0;
    for (int i = thread_index(); i < counters; i += RowBlock::kThreads) progress_counters(params)[i] = 0;
  }
  const RowBlock block = RowBlock::of_schedule(params, schedule, block_index());
  if (block.is_empty()) return;
  const int first = warp_index() * RowBlock::kWarpStrips;
  if (sizeof(T) == 2 && params.channels_first) {
    prepare_strips<T, sizeof(T) == 2, /*kLanes=*/8>(params, block, first, RowBlock::kWarpStrips, head_dim);
  } else {
    prepare_strips<T, false, /*kLanes=*/8>(params, block, first, RowBlock::kWarpStrips, head_dim);
  }
}

}  // namespace

void prepare_rows(const BackwardParams& params, int matrices, int counters, cudaStream_t stream) {
  const Schedule schedule = RowBlock::schedule(params.geometry, matrices);
  with_float_type(params.type, [&]<typename T>() {
    launch("attention's row pass", prepare_kernel<T>, {schedule.size(), RowBlock::kThreads}, stream, params, schedule,
           params.padded_head_dim(), counters);
  });
}

}  // namespace heddle::cuda::attention
