#include <heddle/cuda/float8/passes.cuh>

#include <array>

namespace heddle::cuda::float8 {
namespace {

constexpr int kStoredThreads = 256;
constexpr int kRowsPerThread = 4;

HEDDLE_HOST_DEVICE int vectors_per_row(const ColumnRuns& columns) { return columns.count * columns.width / kVector; }

int64_t count_shares(Pass pass, const ColumnRuns& columns, int64_t rows) {
  return ceil_div<int64_t>(ceil_div<int64_t>(rows, kRowsPerThread * row_step(pass)) * vectors_per_row(columns),
                           kStoredThreads);
}

template <Pass kPass>
__global__ void __launch_bounds__(kStoredThreads)
    stored_columns_kernel(const void* matrix, const ColumnRuns columns, int64_t shares,
                          const __grid_constant__ Copies copies) {
  using Stored = Packed<__nv_bfloat16, kVector>;
  if (!begin_pass<kPass>(copies)) return;
  for_each_share<kPass>(shares, [&](int share) {
    const int64_t number = (int64_t{share} * kStoredThreads) + thread_index();
    const auto own = static_cast<int>(number % vectors_per_row(columns)) * kVector;
    const int column = columns.first + (own / columns.width * columns.spacing) + (own % columns.width);
    const auto for_each_row = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) {
        const int64_t row = ((number / vectors_per_row(columns) * kRowsPerThread) + i) * row_step(kPass);
        if (row < copies.rows) visit(i, (row * copies.width) + column);
      }
    };
    Stored loaded[kRowsPerThread] = {};
    for_each_row([&](int i, int64_t index) { loaded[i] = Stored::load(matrix, index); });
    PlainWriter<Type::kE5m2, kPass> writer(copies);
    for_each_row([&](int i, int64_t index) { writer.write(index, loaded[i].floats()); });
    writer.finish();
  });
}

}  // namespace

void pass_over_stored(Pass pass, const void* matrix, const ColumnRuns& columns, const Copies& copies,
                      cudaStream_t stream) {
  const std::array kernels{stored_columns_kernel<Pass::kSample>, stored_columns_kernel<Pass::kCast>,
                           stored_columns_kernel<Pass::kRepeat>};
  const int64_t shares = count_shares(pass, columns, copies.rows);
  launch("the FP8 cast of stored columns", kernels.at(static_cast<size_t>(pass)), grid_of(pass, shares, kStoredThreads),
         stream, matrix, columns, shares, copies);
}

}  // namespace heddle::cuda::float8
