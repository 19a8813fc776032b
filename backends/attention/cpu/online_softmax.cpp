#include <heddle/backends/attention/cpu/online_softmax.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

namespace heddle::backends::tiled {
namespace {

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

/// Below this exponent, products with the exponential would be subnormal and slow.
constexpr float kLowestExponent = -80;

/// Returns `condition ? yes : no` without a branch, which g++ would not vectorize.
float blend(bool condition, float yes, float no) {
  const uint32_t mask = condition ? ~0U : 0U;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(yes) & mask) | (std::bit_cast<uint32_t>(no) & ~mask));
}

/// exp(x) = power_of_two * (1 + excess) for x in [kLowestExponent, 0], to an ulp or two. Unlike std::exp it can be
/// vectorized.
struct Exponential {
  float power_of_two;
  float excess;

  explicit Exponential(float x) {
    constexpr float kRounder = 0x1.8p23;      // adding it leaves the nearest integer in the low bits
    constexpr float kLog2High = 355.F / 512;  // few enough bits that its product with the power is exact
    constexpr float kLog2Low = -2.12194440e-4F;
    const float rounded = (x * std::numbers::log2e_v<float>)+kRounder;
    const float power = rounded - kRounder;
    const float rest = x - (power * kLog2High) - (power * kLog2Low);
    float series = 1.F / 5040;
    for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F}) series = (series * rest) + term;
    excess = series * rest;
    power_of_two = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23U);
  }
};

float exp_of_negative(float x) {
  const Exponential parts(x);
  return blend(x < kLowestExponent, 0, (parts.excess + 1) * parts.power_of_two);
}

/// Goes through exp(x) - 1, which keeps the digits of a small argument.
float vectorizable_tanh(float x) {
  const float exponent = -2 * std::abs(x);
  const Exponential parts(exponent);
  const float less_one =
      blend(exponent < kLowestExponent, -1, (parts.excess * parts.power_of_two) + (parts.power_of_two - 1));
  return std::copysign(less_one / (2 + less_one), x);
}

float shift_for(float max) { return max == kMinusInfinity ? 0 : max; }

/// Each lane has a query of its own, so no sum crosses the lanes.
void exponentiate_columns(OnlineSoftmax& state, Matrix& scores) {
  for (int64_t first = 0; first < scores.columns(); first += kLanes) {
    float* const max = state.max.row(0) + first;
    float top[kLanes];
    float shift[kLanes];
    float sum[kLanes] = {};
    std::copy_n(max, kLanes, top);
    for (int64_t key = 0; key < scores.rows(); ++key) {
      const float* const row = scores.row(key) + first;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) top[i] = row[i] > top[i] ? row[i] : top[i];
    }
    for (int i = 0; i < kLanes; ++i) shift[i] = shift_for(top[i]);
    for (int64_t key = 0; key < scores.rows(); ++key) {
      float* const row = scores.row(key) + first;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) sum[i] += row[i] = exp_of_negative(row[i] - shift[i]);
    }
    float* const factors = state.factors.row(0) + first;
    float* const sums = state.sum.row(0) + first;
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      factors[i] = exp_of_negative(max[i] - shift[i]);
      sums[i] = (sums[i] * factors[i]) + sum[i];
      max[i] = top[i];
    }
  }
}

/// Reduces a row whose length is a multiple of kLanes. `combine(total, other)` updates the lanes of its first argument.
template <typename Combine>
float reduce_row(const float* row, int64_t length, Combine combine) {
  EightFloats total = eight_floats_at(row);
  for (int64_t i = 8; i < length; i += 8) combine(total, eight_floats_at(row + i));
  combine(total, __builtin_shufflevector(total, total, 4, 5, 6, 7, 0, 1, 2, 3));
  combine(total, __builtin_shufflevector(total, total, 2, 3, 0, 1, 6, 7, 4, 5));
  combine(total, __builtin_shufflevector(total, total, 1, 0, 3, 2, 5, 4, 7, 6));
  return total[0];
}

void exponentiate_rows(OnlineSoftmax& state, Matrix& scores) {
  const int64_t keys = scores.columns();
  for (int64_t query = 0; query < scores.rows(); ++query) {
    float* const row = scores.row(query);
    const float largest = reduce_row(row, keys, [](EightFloats& a, const EightFloats& b) { a = b > a ? b : a; });
    const float top = std::max(state.max[query], largest);
    const float shift = shift_for(top);
#pragma omp simd
    for (int64_t i = 0; i < keys; ++i) row[i] = exp_of_negative(row[i] - shift);
    const float sum = reduce_row(row, keys, [](EightFloats& a, const EightFloats& b) { a += b; });
    state.factors[query] = top == state.max[query] ? 1 : exp_of_negative(state.max[query] - shift);
    state.sum[query] = (state.sum[query] * state.factors[query]) + sum;
    state.max[query] = top;
  }
}

/// Calls `visit(index, query)` for each entry of a tile.
template <typename Visit>
void for_each_score(const Matrix& tile, Along queries, Visit visit) {
  const int64_t columns = tile.columns();
  for (int64_t row = 0; row < tile.rows(); ++row) {
    if (queries == Along::kRows) {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) visit((row * columns) + i, row);
    } else {
#pragma omp simd
      for (int64_t i = 0; i < columns; ++i) visit((row * columns) + i, i);
    }
  }
}

void add_column_dots(Matrix& sums, const Matrix& left, const Matrix& right) {
  for (int64_t first = 0; first < left.columns(); first += kLanes) {
    double totals[kLanes] = {};
    for (int64_t row = 0; row < left.rows(); ++row) {
      const float* const a = left.row(row) + first;
      const float* const b = right.row(row) + first;
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) totals[i] += static_cast<double>(a[i]) * b[i];
    }
    for (int i = 0; i < kLanes; ++i) sums[first + i] += static_cast<float>(totals[i]);
  }
}

void add_row_dots(Matrix& sums, const Matrix& left, const Matrix& right) {
  for (int64_t row = 0; row < left.rows(); ++row) {
    const float* const a = left.row(row);
    const float* const b = right.row(row);
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < left.columns(); ++i) total += static_cast<double>(a[i]) * b[i];
    sums[row] += static_cast<float>(total);
  }
}

}  // namespace

void OnlineSoftmax::start(int64_t first_query, int64_t count, float sink) {
  std::fill_n(&max[first_query], count, sink);
  std::fill_n(&sum[first_query], count, sink == kMinusInfinity ? 0 : 1);
}

HEDDLE_VECTORIZED void OnlineSoftmax::exponentiate(Matrix& scores, Along queries) {
  queries == Along::kRows ? exponentiate_rows(*this, scores) : exponentiate_columns(*this, scores);
}

void OnlineSoftmax::finish() {
  for (int64_t i = 0; i < sum.size(); ++i) {
    if (sum[i] == 0) max[i] = 0;
    factors[i] = sum[i] == 0 ? 0 : 1 / sum[i];
    sum[i] = std::log(sum[i]);
  }
}

HEDDLE_VECTORIZED void SoftmaxGradient::start(const Matrix& outputs, const Matrix& grad_outputs, Along queries) {
  queries == Along::kRows ? add_row_dots(delta, outputs, grad_outputs) : add_column_dots(delta, outputs, grad_outputs);
  for (int64_t i = 0; i < log_sum.size(); ++i) {
    if (log_sum[i] == kMinusInfinity) log_sum[i] = delta[i] = 0;
  }
}

HEDDLE_VECTORIZED void SoftmaxGradient::recover_probabilities(Matrix& scores, Along queries) {
  for_each_score(scores, queries,
                 [s = scores.row(0), shifts = shift.row(0), logs = log_sum.row(0)](auto i, auto query) {
                   s[i] = exp_of_negative(s[i] - shifts[query] - logs[query]);
                 });
}

HEDDLE_VECTORIZED void SoftmaxGradient::differentiate(Matrix& gradients, const Matrix& probabilities, Along queries) {
  for_each_score(gradients, queries,
                 [g = gradients.row(0), p = probabilities.row(0), deltas = delta.row(0)](auto i, auto query) {
                   g[i] = p[i] * (g[i] - deltas[query]);
                 });
}

HEDDLE_VECTORIZED void apply_softcap(Matrix& scores, Matrix& gradients, float cap) {
  float* const score = scores.row(0);
  float* const gradient = gradients.reshape(scores.rows(), scores.columns()).row(0);
  const int64_t count = scores.size();
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float tanh = vectorizable_tanh(score[i] / cap);
    score[i] = cap * tanh;
    gradient[i] = 1 - (tanh * tanh);
  }
}

}  // namespace heddle::backends::tiled
