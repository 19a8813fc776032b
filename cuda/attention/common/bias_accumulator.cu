// Plans the accumulator of a bias's gradient, and rounds it into the gradient.

#include <heddle/cuda/attention/common/bias_accumulator.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = kSquareFloats;

/// A block reads a tile a square at a time, and writes it by rows.
template <typename Accumulator, typename Out>
__global__ void __launch_bounds__(kThreads)
    convert_bias_accumulator_kernel(const __grid_constant__ BackwardParams params) {
  const HeadsView& target = params.grad_bias;
  const int key_tiles = ceil_div(target.columns, kSide);
  const int query_tiles = ceil_div(target.rows, kSide);
  const int key = block_index() % key_tiles * kSide;
  const int query = block_index() / key_tiles % query_tiles * kSide;
  const int head = block_index() / key_tiles / query_tiles;

  __shared__ float tile[kSide][kSide + 4];  // The padding spreads a square's columns over the banks.
  const Accumulator accumulator(params, head);
  const int2 own = Accumulator::position_of(thread_index());
#pragma unroll
  for (int down = 0; down < kSide; down += kStrip) {
#pragma unroll
    for (int across = 0; across < kSide; across += kStrip)
      tile[down + own.x][across + own.y] = accumulator.read(query + down, key + across, thread_index());
  }
  __syncthreads();

  const int across = thread_index() % kSide;
  if (key + across >= target.columns) return;
  Out* const column = target.row<Out>(0, head, query) + key + across;
  const int rows = smaller(kSide, target.rows - query);
#pragma unroll 4
  for (int down = thread_index() / kSide; down < rows; down += kThreads / kSide)
    column[down * target.row_stride] = static_cast<Out>(tile[down][across]);
}

}  // namespace

void plan_bias_accumulator(const ForwardParams& params, BackwardPlan& plan) {
  constexpr int64_t kFewestSharers = 4;
  const HeadsView& bias = params.scores.bias;
  const int64_t heads = int64_t{params.geometry.sequences} * params.geometry.heads;
  if (bias.batch != 1 || bias.rows == 1 || heads < kFewestSharers * bias.heads) return;
  plan.bias_floats = int64_t{bias.heads} * ceil_div(bias.rows, kStrip) * ceil_div(bias.columns, kStrip) * kSquareFloats;
  plan.bias_tiles = 0;  // The gradient then has no parts.
}

template <typename Accumulator>
void convert_bias_accumulator(const BackwardParams& params, cudaStream_t stream) {
  const HeadsView& target = params.grad_bias;
  const int64_t tiles = int64_t{target.heads} * ceil_div(target.rows, kSide) * ceil_div(target.columns, kSide);
  with_float_type(params.grad_bias_is_float32 ? ElementType::kFloat32 : params.type, [&]<typename Out>() {
    launch("attention's conversion of a bias's gradient", convert_bias_accumulator_kernel<Accumulator, Out>,
           {tiles, kThreads}, stream, params);
  });
}

template void convert_bias_accumulator<HopperBiasAccumulator>(const BackwardParams&, cudaStream_t);
template void convert_bias_accumulator<FewKeysBiasAccumulator>(const BackwardParams&, cudaStream_t);

}  // namespace heddle::cuda::attention
