// A thread takes one vector. Threads are numbered with the heads inside the tokens, as the sums lie in memory.

#include <heddle/cuda/attention/ring/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kThreads = 256;

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) accumulate_kernel(const __grid_constant__ AccumulateParams params) {
  int64_t number = (int64_t{block_index()} * kThreads) + thread_index();
  const auto take = [&](int count) {
    const auto digit = static_cast<int>(number % count);
    number /= count;
    return digit;
  };
  const int column = take(params.sum.columns / kSize) * kSize;
  const int head = take(params.sum.heads);
  const int token = take(params.sum.rows);
  if (number >= params.sum.batch) return;
  const auto batch = static_cast<int>(number);
  const auto weight = [&](const HeadsView& weights) {
    return weights.data != nullptr ? *weights.row<float>(batch, head, token) : 1;
  };

  float* const row = params.sum.row<float>(batch, head, token);
  auto sum = load_floats<float, kSize>(row, column);
  const auto part = load_floats<T, kSize>(params.part.row<T>(batch, head, token), column);
  const float kept = weight(params.sum_weights);
  const float added = weight(params.part_weights);
  for (int i = 0; i < kSize; ++i) sum.values[i] = (kept * sum.values[i]) + (added * part.values[i]);
  store_floats<float>(row, column, sum);
}

}  // namespace

void accumulate(const AccumulateParams& params, cudaStream_t stream) {
  constexpr int kVector = 8;
  const auto is_aligned = [](const HeadsView& view, size_t element_bytes) {
    return reinterpret_cast<uintptr_t>(view.data) % (kVector * element_bytes) == 0 && view.columns % kVector == 0 &&
           view.batch_stride % kVector == 0 && view.head_stride % kVector == 0 && view.row_stride % kVector == 0;
  };
  const HeadsView& sum = params.sum;
  with_float_type(params.type, [&]<typename T>() {
    with_flag(is_aligned(sum, sizeof(float)) && is_aligned(params.part, sizeof(T)), [&]<bool kAligned>() {
      constexpr int kSize = kAligned ? kVector : 1;
      const int64_t threads = int64_t{sum.batch} * sum.heads * sum.rows * (sum.columns / kSize);
      launch("ring attention's sum", accumulate_kernel<T, kSize>, {ceil_div<int64_t>(threads, kThreads), kThreads},
             stream, params);
    });
  });
}

}  // namespace heddle::cuda::attention
