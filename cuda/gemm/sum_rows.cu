// A block takes a strip of columns. A matrix of many rows is also cut across, and a second launch sums the parts.
// In a matrix of few, long rows, a thread takes whole columns.

#include <heddle/cuda/gemm/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/gemm/strip.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>

namespace heddle::cuda::gemm {
namespace {

constexpr int kThreads = 512;
constexpr int kMostUncutRows = 2048;
constexpr int kColumnThreads = 128;
constexpr int kLongRowRatio = 256;
constexpr int kBlocksPerSm = 3;
constexpr int kLeastPartRows = 128;  // enough to give each thread eight loads

/// A load whose lines leave the L2 cache first, so that it does not wait for other data to be written back.
template <typename T, int kSize>
HEDDLE_DEVICE Vector<float, kSize> stream_floats(const void* array, int64_t index) {
  using Bits = std::conditional_t<kSize == 1, T, uint4>;
  const Bits bits = __ldcs(reinterpret_cast<const Bits*>(static_cast<const T*>(array) + index));
  Vector<T, kSize> vector;
  memcpy(static_cast<void*>(&vector), &bits, sizeof(vector));
  return convert<float>(vector);
}

template <int kSize>
HEDDLE_DEVICE void store_sums(const RowSum& problem, int64_t index, const Vector<float, kSize>& sums) {
  if (problem.sum_type == ElementType::kFloat32) return store_floats<float>(problem.sum, index, sums);
  problem.sum_type == ElementType::kFloat16 ? store_floats<__half>(problem.sum, index, sums)
                                            : store_floats<__nv_bfloat16>(problem.sum, index, sums);
}

__global__ void __launch_bounds__(kColumnThreads) sum_columns_kernel(const RowSum problem) {
  const int64_t column = 4 * ((int64_t{block_index()} * kColumnThreads) + thread_index());
  if (column >= problem.width) return;
  Vector<float, 4> sums{};
#pragma unroll 8
  for (int64_t row = 0; row < problem.rows; ++row) {
    const auto values = stream_floats<float, 4>(problem.matrix, (row * problem.width) + column);
    for (int i = 0; i < 4; ++i) sums.values[i] += values.values[i];
  }
  store_sums(problem, column, sums);
}

bool has_few_long_rows(const RowSum& problem) {
  const auto addresses = reinterpret_cast<uintptr_t>(problem.matrix) | reinterpret_cast<uintptr_t>(problem.sum);
  return problem.type == ElementType::kFloat32 && problem.width >= kLongRowRatio * problem.rows &&
         problem.width % 4 == 0 && addresses % 16 == 0;
}

/// Part p of the rows gives row p of `problem.sum`.
template <typename T, typename Block>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) sum_rows_kernel(const RowSum problem, int64_t part_rows) {
  const Block block(problem.rows, problem.width, part_rows);
  typename Block::Sums sums{};
#pragma unroll 8
  for (int64_t row = block.first_row; row < block.end_row; row += Block::kRowsAtOnce) {
    const auto values = stream_floats<T, Block::kSize>(problem.matrix, (row * problem.width) + block.column);
    for (int i = 0; i < Block::kSize; ++i) sums.values[i] += values.values[i];
  }
  block.reduce(sums, [&](int64_t column, Vector<float, 1> sum) {
    store_sums(problem, (block.part * problem.width) + column, sum);
  });
}

/// Makes so few parts that all their blocks run at once, and no last wave leaves the GPU half idle.
int64_t rows_per_part(const RowSum& problem) {
  if (problem.rows <= kMostUncutRows) return problem.rows;
  const int strip = kWarpSize * (problem.type == ElementType::kFloat32 ? 4 : 8);
  const int64_t parts = std::max<int64_t>(kBlocksPerSm * sm_count() / ceil_div<int64_t>(problem.width, strip), 2);
  return ceil_div<int64_t>(problem.rows, parts * kLeastPartRows) * kLeastPartRows;
}

int64_t count_parts(const RowSum& problem) { return ceil_div(problem.rows, rows_per_part(problem)); }

/// Parts take wide strips, which read memory faster. A whole matrix takes narrow ones, which fill the GPU.
template <bool kIsCut>
void sum_parts(const RowSum& problem, cudaStream_t stream) {
  with_float_type(problem.type, [&]<typename T>() {
    constexpr int kVector = 16 / sizeof(T);
    const bool aligned = problem.width % kVector == 0 && reinterpret_cast<uintptr_t>(problem.matrix) % 16 == 0;
    with_flag(aligned, [&]<bool kAligned>() {
      using Block = Strip<kThreads, kIsCut ? kWarpSize : 4, kAligned ? kVector : 1>;
      const int64_t part_rows = kIsCut ? rows_per_part(problem) : problem.rows;
      launch("the sum of rows", sum_rows_kernel<T, Block>, Block::grid(problem.rows, problem.width, part_rows), stream,
             problem, part_rows);
    });
  });
}

}  // namespace

int64_t scratch_floats(const RowSum& problem) {
  return count_parts(problem) > 1 ? count_parts(problem) * problem.width : 0;
}

void sum_rows(const RowSum& problem, float* scratch, cudaStream_t stream) {
  if (has_few_long_rows(problem)) {
    const Grid grid{ceil_div<int64_t>(problem.width, 4 * kColumnThreads), kColumnThreads};
    return launch("the sum of rows", sum_columns_kernel, grid, stream, problem);
  }
  const int64_t parts = count_parts(problem);
  if (parts == 1) return sum_parts<false>(problem, stream);
  sum_parts<true>({problem.type, ElementType::kFloat32, problem.rows, problem.width, problem.matrix, scratch}, stream);
  sum_parts<false>({ElementType::kFloat32, problem.sum_type, parts, problem.width, scratch, problem.sum}, stream);
}

}  // namespace heddle::cuda::gemm
