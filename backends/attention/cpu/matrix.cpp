#include <ATen/Dispatch.h>
#include <ATen/native/CPUBlas.h>
#include <heddle/backends/attention/cpu/matrix.h>

#include <bit>
#include <limits>
#include <numbers>

// Compiles a function's loops for each width of vector. The loader picks one.
#if defined(__x86_64__) && !defined(__clang__)
#define HEDDLE_VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), gnu::flatten]]
#else
#define HEDDLE_VECTORIZED
#endif

namespace heddle::backends::tiled {
namespace {

constexpr int kLanes = 16;  // a tile's sides are multiples of it
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// exp(x) for x <= 0, to an ulp or two. Unlike std::exp it can be vectorized.
float exp_of_negative(float x) {
  constexpr float kLowest = -80;            // below it, products with the result would be subnormal and slow
  constexpr float kRounder = 0x1.8p23;      // adding it leaves the nearest integer in the low bits
  constexpr float kLog2High = 355.F / 512;  // few enough bits that its product with the power is exact
  constexpr float kLog2Low = -2.12194440e-4F;
  const float rounded = (x * std::numbers::log2e_v<float>)+kRounder;
  const float power = rounded - kRounder;
  const float rest = x - (power * kLog2High) - (power * kLog2Low);
  float series = 1.F / 5040;
  for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F}) series = (series * rest) + term;
  const float result = series * std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23U);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(result) & (x < kLowest ? 0U : ~0U));
}

/// The tokens or the channels of a tile.
struct Axis {
  int64_t size;
  int64_t matrix_stride;
  int64_t tensor_stride;
};

/// Calls `visit(entry, element)` for each pair of a matrix's and a tensor's that belong together, in the tensor's
/// order.
template <typename Entry, typename Visit>
void for_each_pair(Entry* entries, int64_t rows, int64_t columns, const at::Tensor& tensor, Tokens tokens, Along along,
                   Visit visit) {
  const bool by_rows = along == Along::kRows;
  Axis outer{std::min(by_rows ? rows : columns, tensor.size(2) - tokens.first), by_rows ? columns : 1,
             tensor.stride(2)};
  Axis inner{by_rows ? columns : rows, by_rows ? 1 : columns, tensor.stride(3)};
  if (inner.size == 1 || outer.tensor_stride < inner.tensor_stride) std::swap(outer, inner);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "tiled", [&] {
    constexpr int64_t kPerLine = 64 / sizeof(scalar_t);
    scalar_t* const corner = tensor.data_ptr<scalar_t>() + (tokens.batch * tensor.stride(0)) +
                             (tokens.head * tensor.stride(1)) + (tokens.first * tensor.stride(2));
    const auto element = [&](int64_t i, int64_t j) {
      return corner + (i * outer.tensor_stride) + (j * inner.tensor_stride);
    };
    // A head's rows are too short, and too far apart, for the processor to fetch them ahead by itself.
    for (int64_t i = 0; i < outer.size; ++i) {
      for (int64_t j = 0; j < inner.size; j += kPerLine) __builtin_prefetch(element(i, j), /*rw=*/0, /*locality=*/2);
    }
    for (int64_t i = 0; i < outer.size; ++i) {
      for (int64_t j = 0; j < inner.size; ++j) {
        visit(entries[(i * outer.matrix_stride) + (j * inner.matrix_stride)], *element(i, j));
      }
    }
  });
}

void multiply_matrices(Matrix& result, const Matrix& left, const Matrix& right, int64_t terms, bool adds) {
  for (int64_t term = 0; term < left.columns(); term += terms) {
    at::native::cpublas::brgemm(left.rows(), right.columns(), std::min(terms, left.columns() - term), left.columns(),
                                right.columns(), result.columns(), adds || term > 0, left.row(0) + term,
                                right.row(term), result.row(0), /*is_vnni=*/false);
  }
}

}  // namespace

void Matrix::load(const at::Tensor& tensor, Tokens tokens, Along along, float factor) {
  if (tokens.first + (along == Along::kRows ? rows_ : columns_) > tensor.size(2)) fill(0);
  for_each_pair(row(0), rows_, columns_, tensor, tokens, along,
                [factor](float& entry, auto element) { entry = static_cast<float>(element) * factor; });
}

void Matrix::store(const at::Tensor& tensor, Tokens tokens, Along along, float factor) const {
  for_each_pair(row(0), rows_, columns_, tensor, tokens, along,
                [factor](float entry, auto& element) { element = entry * factor; });
}

void Matrix::set_product(const Matrix& left, const Matrix& right, int64_t terms) {
  multiply_matrices(*this, left, right, terms, /*adds=*/false);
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

HEDDLE_VECTORIZED void Matrix::scale_columns(const Matrix& factors) {
  for (int64_t i = 0; i < rows_; ++i) std::transform(row(i), row(i + 1), factors.row(0), row(i), std::multiplies());
}

HEDDLE_VECTORIZED void weigh(Matrix& scores, RowStats& stats, Matrix& correction) {
  for (int64_t first = 0; first < scores.columns(); first += kLanes) {
    float* const max = stats.max.row(0) + first;
    float top[kLanes];
    float base[kLanes];
    float sum[kLanes] = {};
    std::copy_n(max, kLanes, top);
    for (int64_t key = 0; key < scores.rows(); ++key) {
      const float* const row = scores.row(key) + first;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) top[i] = row[i] > top[i] ? row[i] : top[i];
    }
    for (int i = 0; i < kLanes; ++i) base[i] = top[i] == kMinusInfinity ? 0 : top[i];
    for (int64_t key = 0; key < scores.rows(); ++key) {
      float* const row = scores.row(key) + first;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) sum[i] += row[i] = exp_of_negative(row[i] - base[i]);
    }
    float* const factors = correction.row(0) + first;
    float* const sums = stats.sum.row(0) + first;
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      factors[i] = exp_of_negative(max[i] - base[i]);
      sums[i] = (sums[i] * factors[i]) + sum[i];
      max[i] = top[i];
    }
  }
}

HEDDLE_VECTORIZED void recover_probabilities(Matrix& scores, const Matrix& shift, const Matrix& log_sum) {
  const float* const shifts = shift.row(0);
  const float* const log_sums = log_sum.row(0);
  for (int64_t key = 0; key < scores.rows(); ++key) {
    float* const row = scores.row(key);
#pragma omp simd
    for (int64_t i = 0; i < scores.columns(); ++i) row[i] = exp_of_negative(row[i] - shifts[i] - log_sums[i]);
  }
}

HEDDLE_VECTORIZED void differentiate_softmax(Matrix& gradients, const Matrix& probabilities, const Matrix& delta) {
  const float* const deltas = delta.row(0);
  for (int64_t key = 0; key < gradients.rows(); ++key) {
    float* const row = gradients.row(key);
    const float* const weights = probabilities.row(key);
#pragma omp simd
    for (int64_t i = 0; i < gradients.columns(); ++i) row[i] = weights[i] * (row[i] - deltas[i]);
  }
}

HEDDLE_VECTORIZED void dot_columns(Matrix& sums, const Matrix& left, const Matrix& right) {
  for (int64_t first = 0; first < left.columns(); first += kLanes) {
    double totals[kLanes] = {};
    for (int64_t row = 0; row < left.rows(); ++row) {
      const float* const a = left.row(row) + first;
      const float* const b = right.row(row) + first;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) totals[i] += static_cast<double>(a[i]) * b[i];
    }
    std::copy_n(totals, kLanes, sums.row(0) + first);
  }
}

HEDDLE_VECTORIZED void draw_dropout(Matrix& factors, const cuda::dropout::Stream& bits,
                                    cuda::dropout::Threshold threshold, float kept, int query, int key) {
  for (int64_t block = 0; block < factors.rows() * factors.columns() / kLanes / kLanes; ++block) {
    const int64_t down = block % (factors.rows() / kLanes) * kLanes;
    const int64_t across = block / (factors.rows() / kLanes) * kLanes;
    uint32_t pairs[2][2][32];  // by the half of the keys and of the queries; then by the pair of keys and the query
#pragma omp simd
    for (uint32_t i = 0; i < 32; ++i) {
      const cuda::dropout::Words words =
          bits.bits((query + across) / kLanes, (key + down) / kLanes, (i % 8 * 4) + (i / 8));
      for (int part = 0; part < 4; ++part) pairs[part / 2][part % 2][i] = draws(words, part % 2 == 1, part / 2 == 1);
    }
    for (int64_t row = 0; row < kLanes; ++row) {
      uint32_t own[kLanes];
      for (int64_t half = 0; half < 2; ++half) std::copy_n(&pairs[row / 8][half][row % 8 / 2 * 8], 8, &own[8 * half]);
      float* const target = factors.row(down + row) + across;
      const unsigned shift = row % 2 == 0 ? 0 : 16;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) target[i] = threshold.keeps(own[i] >> shift) ? kept : 0;
    }
  }
}

}  // namespace heddle::backends::tiled
