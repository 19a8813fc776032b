#include <ATen/native/CPUBlas.h>
#include <heddle/backends/attention/cpu/matrix.h>
#include <torch/headeronly/version.h>

#include <functional>

namespace heddle::backends::tiled {
namespace {

/// Whether LibTorch's GEMM finishes a sum before it adds it to the result. Later releases may start the sum from the
/// result instead, as 2.16 does with AVX-512. That joins all runs into one, whose error grows with its length.
constexpr bool kGemmAddsLast = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 11;

void multiply_matrices(Matrix& result, const Matrix& left, const Matrix& right, int64_t terms, bool adds) {
  thread_local Matrix run;
  for (int64_t term = 0; term < left.columns(); term += terms, adds = true) {
    const bool sums_apart = adds && !kGemmAddsLast;
    Matrix& target = sums_apart ? run.reshape(result.rows(), result.columns()) : result;
    at::native::cpublas::brgemm(left.rows(), right.columns(), std::min(terms, left.columns() - term), left.columns(),
                                right.columns(), result.columns(), adds && !sums_apart, left.row(0) + term,
                                right.row(term), target.row(0), /*is_vnni=*/false);
    if (sums_apart) result.add(run);
  }
}

}  // namespace

Tokens Matrix::tokens(Along along) {
  auto* const data = reinterpret_cast<std::byte*>(row(0));
  return along == Along::kRows ? Tokens{data, c10::kFloat, rows_, columns_, columns_, 1}
                               : Tokens{data, c10::kFloat, columns_, rows_, 1, columns_};
}

HEDDLE_VECTORIZED void Matrix::fill(float value) { std::fill_n(row(0), size(), value); }

void Matrix::load(const Tokens& source, Along along, float factor) {
  const Tokens own = tokens(along);
  prefetch(source.slice(0, own.count));
  if (source.count < own.count || source.channels < own.channels) fill(0);
  copy(source, own, factor);
}

void Matrix::store(const Tokens& target, Along along, float factor) {
  const Tokens own = tokens(along);
  prefetch(target.slice(0, own.count));
  copy(own, target, factor);
}

void Matrix::set_product(const Matrix& left, const Matrix& right, int64_t terms) {
  multiply_matrices(reshape(left.rows(), right.columns()), left, right, terms, /*adds=*/false);
}

void Matrix::add_product(const Matrix& left, const Matrix& right) {
  multiply_matrices(*this, left, right, left.columns(), /*adds=*/true);
}

HEDDLE_VECTORIZED void Matrix::add(const Matrix& other) {
  std::transform(row(0), row(rows_), other.row(0), row(0), std::plus());
}

HEDDLE_VECTORIZED void Matrix::multiply(const Matrix& other) {
  std::transform(row(0), row(rows_), other.row(0), row(0), std::multiplies());
}

HEDDLE_VECTORIZED void Matrix::scale(const Matrix& factors, Along along) {
  for (int64_t i = 0; i < rows_; ++i) {
    if (along == Along::kColumns) {
      std::transform(row(i), row(i + 1), factors.row(0), row(i), std::multiplies());
    } else {
      std::transform(row(i), row(i + 1), row(i), [factor = factors.row(0)[i]](float x) { return x * factor; });
    }
  }
}

}  // namespace heddle::backends::tiled
