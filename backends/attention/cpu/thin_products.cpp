#include <heddle/backends/attention/cpu/thin_products.h>

namespace heddle::backends::tiled {
namespace {

/// The rows of a weighted sum.
struct Summands {
  const float* weights;
  int64_t weight_stride;
  const float* rows;
  int64_t row_stride;
  int64_t count;
};

/// Sums 8 * kVectors channels from `channel` on. The sums stay in registers.
template <int kVectors, bool kAdds>
void sum_channels(float* result, const Summands& summands, int64_t channel) {
  EightFloats sums[kVectors] = {};
  for (int64_t n = 0; n < summands.count; ++n) {
    const float weight = summands.weights[n * summands.weight_stride];
    const float* const row = summands.rows + (n * summands.row_stride) + channel;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kVectors; ++i) sums[i] += weight * eight_floats_at(row + (8 * i));
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < kVectors; ++i) {
    EightFloats& target = eight_floats_at(result + channel + (8 * i));
    target = kAdds ? target + sums[i] : sums[i];
  }
}

/// Fills each row of `result` with the weighted sum that `summands_of(row)` describes. The channels are the outer loop,
/// so that a part of the summands stays in the first-level cache for all rows.
template <bool kAdds, typename SummandsOf>
void sum_rows(Matrix& result, SummandsOf summands_of) {
  int64_t channel = 0;
  const auto in_runs_of = [&]<int kVectors>(std::integral_constant<int, kVectors>) {
    for (constexpr int kChannelsAtOnce = 8 * kVectors; channel + kChannelsAtOnce <= result.columns();
         channel += kChannelsAtOnce) {
      for (int64_t row = 0; row < result.rows(); ++row) {
        sum_channels<kVectors, kAdds>(result.row(row), summands_of(row), channel);
      }
    }
  };
  in_runs_of(std::integral_constant<int, 8>());
  in_runs_of(std::integral_constant<int, 4>());
  in_runs_of(std::integral_constant<int, 2>());
}

}  // namespace

HEDDLE_VECTORIZED void dot_tokens(Matrix& result, const Matrix& rows, const Tokens& tokens) {
  result.reshape(rows.rows(), tokens.count);
  const int64_t stride = tokens.token_stride;
  for (int64_t first = 0; first < tokens.count; first += 8) {
    const float* const eight = reinterpret_cast<const float*>(tokens.data) + (first * stride);
    for (int64_t row = 0; row < rows.rows(); ++row) {
      EightFloats sums[8] = {};
      for (int64_t channel = 0; channel < rows.columns(); channel += 8) {
        const EightFloats own = eight_floats_at(rows.row(row) + channel);
#pragma GCC unroll 8
        for (int64_t i = 0; i < 8; ++i) sums[i] += own * eight_floats_at(eight + (i * stride) + channel);
      }
      sum_lanes(sums);
      eight_floats_at(result.row(row) + first) = sums[0];
    }
  }
}

HEDDLE_VECTORIZED void add_weighted_tokens(Matrix& result, const Matrix& weights, const Tokens& tokens) {
  const auto* const rows = reinterpret_cast<const float*>(tokens.data);
  sum_rows<true>(result,
                 [&](int64_t row) { return Summands{weights.row(row), 1, rows, tokens.token_stride, tokens.count}; });
}

HEDDLE_VECTORIZED void sum_outer_products(Matrix& result, const Matrix& weights, const Matrix& rows) {
  sum_rows<false>(result.reshape(weights.columns(), rows.columns()), [&](int64_t row) {
    return Summands{weights.row(0) + row, weights.columns(), rows.row(0), rows.columns(), rows.rows()};
  });
}

}  // namespace heddle::backends::tiled
