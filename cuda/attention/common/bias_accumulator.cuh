#pragma once

// Where many heads share a bias, the kernel that computes dK adds their dS to a float32 accumulator, which spares a
// second pass over the scores. The accumulator consists of squares of 16 x 16. Each lies in memory as a fragment does
// in registers, so that an atomic addition fills whole lines.

#include <heddle/cuda/attention/common/scores.cuh>

namespace heddle::cuda::attention {

inline constexpr int kSquareFloats = kStrip * kStrip;

/// The fragments have keys for rows if they are `kTransposed`. A lane adds `kRun` values with one instruction.
template <bool kTransposed, int kRun>
class BiasAccumulator {
 public:
  HEDDLE_DEVICE BiasAccumulator(const BackwardParams& params, int head)
      : rows_(ceil_div(kTransposed ? params.grad_bias.columns : params.grad_bias.rows, kStrip)),
        columns_(ceil_div(kTransposed ? params.grad_bias.rows : params.grad_bias.columns, kStrip)),
        first_(params.bias_accumulator +
               (int64_t{smaller(head, params.grad_bias.heads - 1)} * rows_ * columns_ * kSquareFloats)) {}

  template <int kColumns>
  HEDDLE_DEVICE void add(const Fragment<kColumns>& grad_scores, const Place<kTransposed>& place) const {
    const int row = place.row() / kStrip;
    const int column = place.column() / kStrip;
    if (row >= rows_) return;
    float* const own = square(row, column) + (kRun * place.lane.index);
#pragma unroll
    for (int i = 0; i < Fragment<kColumns>::kSize; i += kRun) {
      if (i * kWarpSize / kSquareFloats < columns_ - column)
        add_atomically<kRun>(own + (i * kWarpSize), &grad_scores.values[i]);
    }
  }

  /// Returns float `index` of the square at (`query`, `key`), or 0 outside the accumulator.
  [[nodiscard]] HEDDLE_DEVICE float read(int query, int key, int index) const {
    const int row = (kTransposed ? key : query) / kStrip;
    const int column = (kTransposed ? query : key) / kStrip;
    return row < rows_ && column < columns_ ? square(row, column)[index] : 0;
  }

  /// Returns the query and the key of float `index`, within its square.
  HEDDLE_DEVICE static int2 position_of(int index) {
    const int lane = index / kRun % kWarpSize;
    const int value = (index / (kRun * kWarpSize) * kRun) + (index % kRun);
    const int down = (value / 2 % 2 * 8) + (lane / 4);
    const int across = (value / 4 * 8) + (lane % 4 * 2) + (value % 2);
    return kTransposed ? int2{across, down} : int2{down, across};
  }

 private:
  [[nodiscard]] HEDDLE_DEVICE float* square(int row, int column) const {
    return first_ + (((int64_t{row} * columns_) + column) * kSquareFloats);
  }

  int rows_;  ///< in squares, as `columns_` is
  int columns_;
  float* first_;
};

using HopperBiasAccumulator = BiasAccumulator</*kTransposed=*/true, 4>;
using FewKeysBiasAccumulator = BiasAccumulator</*kTransposed=*/false, 1>;

/// Gives the plan an accumulator, unless zeroing and converting it would cost more than the second pass.
void plan_bias_accumulator(const ForwardParams& params, BackwardPlan& plan);

/// Rounds the accumulator into `grad_bias`.
template <typename Accumulator>
void convert_bias_accumulator(const BackwardParams& params, cudaStream_t stream);

}  // namespace heddle::cuda::attention
