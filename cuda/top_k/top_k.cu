// Choosing blocks reads Q and K once, so the means are bound by memory. The scores of the blocks are small beside that.
// Both kernels work in a fixed order, so that a recomputed forward pass chooses the same blocks.

#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/top_k/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::top_k {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerSm = 8;     // Left to itself, ptxas aims at more and spills.
constexpr int kLoadsInFlight = 16;  // the smallest block

/// A thread sums `kSize` channels over the tokens of one block.
template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) block_means_kernel(const __grid_constant__ MeansParams params) {
  const HeadsView& tokens = params.tokens;
  const int64_t thread = (int64_t{block_index()} * kThreads) + thread_index();
  int64_t rest = thread;
  const auto take = [&](int count) {
    const auto digit = static_cast<int>(rest % count);
    rest /= count;
    return digit;
  };
  const int channel = take(tokens.columns / kSize) * kSize;
  const int begin = take(ceil_div(tokens.rows, params.block_size)) * params.block_size;
  const int head = take(tokens.heads);
  if (rest >= tokens.batch) return;
  const auto batch = static_cast<int>(rest);
  const int end = smaller(begin + params.block_size, tokens.rows);
  const T* const column = tokens.row<const T>(batch, head, 0) + (channel * tokens.column_stride);

  Vector<float, kSize> sums{};
  float count = 0;
  for (int first = begin; first < end; first += kLoadsInFlight) {
    Vector<T, kSize> loaded[kLoadsInFlight];
#pragma unroll
    for (int n = 0; n < kLoadsInFlight; ++n) {
      loaded[n] = load_vector<T, kSize>(column + (smaller(first + n, end - 1) * tokens.row_stride));
    }
#pragma unroll
    for (int n = 0; n < kLoadsInFlight; ++n) {
      const bool counts =
          first + n < end && (params.counted == nullptr || params.counted[(int64_t{batch} * tokens.rows) + first + n]);
      for (int i = 0; i < kSize; ++i) sums.values[i] += counts ? static_cast<float>(loaded[n].values[i]) : 0;
      count += counts ? 1 : 0;
    }
  }
  for (float& sum : sums.values) sum /= count;
  store_floats<float>(params.means, thread * kSize, sums);
}

/// Returns an integer that orders as the score does, with NaN as -inf and -0 as 0.
HEDDLE_DEVICE uint32_t ordered_bits(float score) {
  constexpr uint32_t kSign = 1U << 31U;
  const uint32_t bits = __float_as_uint(fmaxf(score, -kInfinity) + 0.F);
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

/// A warp takes a row. It finds the lowest kept score bit by bit, as a radix select does, and so sorts nothing.
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    keep_highest_kernel(const __grid_constant__ ChoiceParams params) {
  const int64_t warp = (int64_t{block_index()} * (kThreads / kWarpSize)) + warp_index();
  if (warp >= params.matrices * params.rows) return;
  const float* const scores = params.scores + (warp * params.columns);
  const auto row = static_cast<int>(warp % params.rows);
  const bool has_own = params.is_causal && row < params.columns;
  const int candidates = has_own ? row : params.columns;
  const int wanted = smaller(params.k - (has_own ? 1 : 0), candidates);
  const auto count_above = [&](uint32_t bound) {
    int count = 0;
    for (int column = lane_index(); column < candidates; column += kWarpSize) {
      count += ordered_bits(scores[column]) > bound ? 1 : 0;
    }
    return __reduce_add_sync(kAllLanes, count);
  };

  uint32_t threshold = 0;  // At least `wanted` scores reach it.
  for (uint32_t bit = 1U << 31U; bit != 0; bit >>= 1U) {
    const int reaching = count_above((threshold | bit) - 1);
    if (reaching >= wanted) threshold |= bit;
    if (reaching == wanted) break;
  }

  int ties_left = wanted - count_above(threshold);
  for (int first = 0; first < params.columns; first += kWarpSize) {
    const int column = first + lane_index();
    const uint32_t bits = column < candidates ? ordered_bits(scores[column]) : 0;
    const bool is_tie = column < candidates && bits == threshold;
    const uint32_t ties = __ballot_sync(kAllLanes, is_tie);
    const bool wins = is_tie ? __popc(ties & ((1U << lane_index()) - 1)) < ties_left : bits > threshold;
    if (column < params.columns) params.layout[(warp * params.columns) + column] = wins || (has_own && column == row);
    ties_left -= __popc(ties);
  }
}

}  // namespace

void block_means(const MeansParams& params, cudaStream_t stream) {
  const HeadsView& tokens = params.tokens;
  const int64_t means =
      int64_t{tokens.batch} * tokens.heads * ceil_div(tokens.rows, params.block_size) * tokens.columns;
  with_float_type(params.type, [&]<typename T>() {
    with_flag(params.is_aligned, [&]<bool kAligned>() {
      constexpr int kSize = kAligned ? kVector : 1;
      launch("the kernel for block means", block_means_kernel<T, kSize>,
             {ceil_div<int64_t>(means / kSize, kThreads), kThreads}, stream, params);
    });
  });
}

void keep_highest(const ChoiceParams& params, cudaStream_t stream) {
  const Grid grid{ceil_div<int64_t>(params.matrices * params.rows, kThreads / kWarpSize), kThreads};
  launch("the top-k kernel", keep_highest_kernel, grid, stream, params);
}

}  // namespace heddle::cuda::top_k
