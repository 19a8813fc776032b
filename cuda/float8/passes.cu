#include <heddle/cuda/float8/passes.cuh>

#include <array>

namespace heddle::cuda::float8 {
namespace {

constexpr int kStoredThreads = 256;
constexpr int kRowsPerThread = 4;

HEDDLE_HOST_DEVICE int vectors_per_row(const ColumnRuns& columns) { return columns.count * columns.width / kVector; }

/// A thread has one vector of the columns, and takes every `groups`-th group of kRowsPerThread rows.
template <Pass kPass, bool kSums = false>
__global__ void __launch_bounds__(kStoredThreads)
    stored_columns_kernel(const void* matrix, const ColumnRuns columns, int64_t groups, int64_t shares,
                          const __grid_constant__ Copies copies) {
  using Stored = Packed<__nv_bfloat16, kVector>;
  if (!begin_pass<kPass>(copies)) return;
  for_each_share<kPass>(shares, [&](int share) {
    const int64_t number = (int64_t{share} * kStoredThreads) + thread_index();
    const int64_t first_group = number / vectors_per_row(columns);
    const auto own = static_cast<int>(number % vectors_per_row(columns)) * kVector;
    const int column = columns.first + (own / columns.width * columns.spacing) + (own % columns.width);
    const auto for_each_row = [&](int64_t group, auto visit) {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) {
        const int64_t row = ((group * kRowsPerThread) + i) * row_step(kPass);
        if (row < copies.rows && first_group < groups) visit(i, (row * copies.width) + column);
      }
    };
    Floats sums = {};
    // All threads take equally many steps, since whole warps must construct a writer.
    for (int64_t offset = 0; offset * kRowsPerThread < copies.rows; offset += groups) {
      const int64_t group = first_group + offset;
      Stored loaded[kRowsPerThread] = {};
      for_each_row(group, [&](int i, int64_t index) { loaded[i] = Stored::load(matrix, index); });
      PlainWriter<Type::kE5m2, kPass> writer(copies);
      for_each_row(group, [&](int i, int64_t index) { writer.write(index, loaded[i].floats()); });
      writer.finish();
      for (const Stored& row : loaded) {
        for (int i = 0; i < kVector; ++i) sums.values[i] += row.floats().values[i];
      }
      if (!kSums) break;
    }
    if (kSums && first_group < groups)
      store_floats<float>(copies.partial_sums, (first_group * copies.width) + column, sums);
  });
}

}  // namespace

void pass_over_stored(Pass pass, const void* matrix, const ColumnRuns& columns, const Copies& copies,
                      int64_t partial_rows, cudaStream_t stream) {
  const bool sums = partial_rows > 0;
  const std::array kernels{stored_columns_kernel<Pass::kSample>,
                           sums ? stored_columns_kernel<Pass::kCast, true> : stored_columns_kernel<Pass::kCast>,
                           stored_columns_kernel<Pass::kRepeat>};
  const int64_t groups = sums ? partial_rows : ceil_div<int64_t>(copies.rows, kRowsPerThread * row_step(pass));
  const auto shares = ceil_div<int64_t>(groups * vectors_per_row(columns), kStoredThreads);
  launch("the FP8 cast of stored columns", kernels.at(static_cast<size_t>(pass)), grid_of(pass, shares, kStoredThreads),
         stream, matrix, columns, groups, shares, copies);
}

}  // namespace heddle::cuda::float8
