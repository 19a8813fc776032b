#include <heddle/cuda/dropout/mask.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::dropout {
namespace {

constexpr int kWarps = 8;

// Each warp fills one line.
__global__ void __launch_bounds__(kWarps* kWarpSize) dropout_mask_kernel(const MaskParams params) {
  const int64_t line = (int64_t{block_index()} * kWarps) + warp_index();
  if (line < params.batch_heads * params.rows) params.fill_line(line, lane_index(), kWarpSize);
}

}  // namespace

void fill_mask(const MaskParams& params, cudaStream_t stream) {
  const Grid grid{.blocks = ceil_div<int64_t>(params.batch_heads * params.rows, kWarps), .threads = kWarps * kWarpSize};
  launch("the dropout mask's kernel", dropout_mask_kernel, grid, stream, params);
}

}  // namespace heddle::cuda::dropout
