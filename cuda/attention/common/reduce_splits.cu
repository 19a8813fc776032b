// The reduction after a split-K backward pass: it adds the splits' partial dK or dV in a fixed order.
#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 4;

template <typename T>
__global__ void __launch_bounds__(kThreads) reduce_splits_kernel(const HeadsView parts, const HeadsView sum) {
  const int index = (block_index() * kThreads) + thread_index();
  const int chunks = ceil_div(sum.columns, kChunk);
  const int column = index % chunks * kChunk;
  const int row = index / chunks % sum.rows;
  const int batch_head = index / chunks / sum.rows;
  const int head = batch_head % sum.heads;
  const int batch = batch_head / sum.heads;
  if (batch >= sum.batch) return;
  Vector<float, kChunk> totals{};
#pragma unroll 4
  for (int part = batch; part < parts.batch; part += sum.batch) {
    const auto addends = load_vector<float, kChunk>(parts.row<float>(part, head, row) + column);
    for (int i = 0; i < kChunk; ++i) totals.values[i] += addends.values[i];
  }
  T* const target = sum.row<T>(batch, head, row);
  for (int i = 0; i < kChunk; ++i) {
    if (column + i < sum.columns) target[(column + i) * sum.column_stride] = static_cast<T>(totals.values[i]);
  }
}

}  // namespace

void reduce_splits(const HeadsView& parts, const HeadsView& sum, ElementType type, cudaStream_t stream) {
  const int64_t chunks = int64_t{sum.batch} * sum.heads * sum.rows * ceil_div(sum.columns, kChunk);
  with_float_type(type, [&]<typename T>() {
    launch("attention's split-K reduction", reduce_splits_kernel<T>, {ceil_div<int64_t>(chunks, kThreads), kThreads},
           stream, parts, sum);
  });
}

}  // namespace heddle::cuda::attention
