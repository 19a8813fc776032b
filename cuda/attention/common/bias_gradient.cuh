#pragma once

// Computes the gradient of a float mask. A block owns one tile of `grad_bias`, recomputes dS for the tiles of scores
// that add to it, and writes the sum once. So it needs no atomics, and no buffer the size of the scores.

#include <heddle/cuda/runtime/grid.h>
#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/common/tile_walk.cuh>

namespace heddle::cuda::attention::bias_tiles {

inline constexpr int kSide = kMaskTile;
inline constexpr int kStrips = kSide / kStrip;
inline constexpr int kThreads = kStrips * kWarpSize;

/// Returns how many rows of `grad_bias` a block writes.
HEDDLE_HOST_DEVICE int rows_of_tile(const BackwardParams& params) {
  static_assert(kBiasPartRows == kStrips);
  return params.scores.bias.rows == 1 ? kBiasPartRows : kSide;
}

inline Grid grid(const BackwardParams& params, size_t shared_bytes) {
  const HeadsView& sums = params.grad_bias;
  return {.blocks = int64_t{sums.batch} * sums.heads * ceil_div(sums.rows, rows_of_tile(params)) *
                    ceil_div(sums.columns, kSide),
          .threads = kThreads,
          .shared_bytes = shared_bytes};
}

/// Bit `kStrips * row + column` says whether the layout keeps that 16 x 16 part of a tile.
HEDDLE_DEVICE uint32_t kept_strips(const Layout& layout, int batch, int head, int query, int key) {
  if (layout.is_dense()) return kAllLanes;
  const int part = lane_index() % (kStrips * kStrips);
  return __ballot_sync(kAllLanes,
                       layout.keeps(batch, head, query + (part / kStrips * kStrip), key + (part % kStrips * kStrip)));
}

template <typename Out>
HEDDLE_DEVICE void store_tile_as(Fragment<kSide>& sums, const BackwardParams& params, int batch, int head,
                                 int first_row, int key) {
  const HeadsView& tensor = params.grad_bias;
  const Lane lane;
  const bool folds = params.scores.bias.rows == 1;
  const int warp_row = first_row + (warp_index() * (folds ? 1 : kFragmentRows));
  sums.for_each([&](float sum, int group, int half, int odd) {
    if (folds && half == 0) {
      sum += sums.at(group, 1, odd);
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    const int row = warp_row + lane.row(half);
    const int column = key + lane.column(group, odd);
    if (row < (folds ? warp_row + 1 : tensor.rows) && column < tensor.columns)
      tensor.row<Out>(batch, head, row)[column] = static_cast<Out>(sum);
  });
}

/// Stores the block's tile from (`first_row`, `key`). Where the bias has one row, each warp sums its own into one.
template <typename T>
HEDDLE_DEVICE void store_tile(Fragment<kSide>& sums, const BackwardParams& params, int batch, int head, int first_row,
                              int key) {
  params.grad_bias_is_float32 ? store_tile_as<float>(sums, params, batch, head, first_row, key)
                              : store_tile_as<T>(sums, params, batch, head, first_row, key);
}

/// Computes and stores a block's tile. The architecture's `operands` take V::kHeadDim channels at a time, at most
/// kMaxChannels. Their `load(place, channel)` starts to bring Q, K, dO and V of the tile whose corner is warp 0's
/// place, and their `multiply(scores, gradients)` accumulates Q K^T and dO V^T.
template <typename V, typename Operands>
HEDDLE_DEVICE void sum_tile(const BackwardParams& params, Operands operands) {
  const Geometry& geometry = params.geometry;
  const HeadsView& target = params.grad_bias;
  // The block has its own index along each axis. Where the scores' axis is longer, it also takes every n-th after that.
  int number = block_index();
  const auto own = [&](int size, int step) {
    const int count = ceil_div(size, step);
    const int index = number % count;
    number /= count;
    return index * step;
  };
  const int key = own(target.columns, kSide);
  const int tile_rows = rows_of_tile(params);
  const int first_row = own(target.rows, tile_rows);
  const int first_head = own(target.heads, 1);
  const int first_index = own(target.batch, 1);
  const int first_query = first_row / tile_rows * kSide;
  const int query_step = ceil_div(target.rows, tile_rows) * kSide;
  const int warp_row = warp_index() * kFragmentRows;

  Fragment<kSide> sums{};
  for (int index = first_index; index < geometry.sequences; index += target.batch) {
    const Sequence sequence = geometry.sequence(index);
    for (int head = first_head; head < geometry.heads; head += target.heads) {
      for (int query = first_query; query < geometry.max_queries; query += query_step) {
        if (!sequence.sees_any({query, query + kSide}, {key, key + kSide})) continue;
        const TileFlags flags = classify_tile<kSide, kSide>(params.scores, sequence, head, query, key);
        if ((flags & kVisible) == 0) continue;
        const uint32_t kept = kept_strips(params.layout, index, head, query, key);
        if (kept == 0) continue;
        const Place<false> place{sequence, head, query + warp_row, key, flags};
        Fragment<kSide> scores{};
        Fragment<kSide> gradients{};
        operands.load(place, 0);
        const LseDeltaByRow lse_delta(*lse_delta_of(params, sequence, head, place.query));
        const auto draws = draw_dropout<V, kSide>(dropout_stream(params, sequence, head), params.dropout, place);
        operands.multiply(scores, gradients);
        for (int channel = V::kHeadDim;
             V::kHeadDim == Operands::kMaxChannels && channel < larger(params.query.columns, params.value.columns);
             channel += V::kHeadDim) {
          operands.load(place, channel);
          operands.multiply(scores, gradients);
        }
        // The bias is added after the soft cap and `score`.
        differentiate_scores<V, /*kThroughRules=*/false>(scores, gradients, params, place, lse_delta, draws, [] {});
        sums.for_each([&](float& sum, int group, int half, int odd) {
          if ((kept & (1U << ((warp_index() * kStrips) + (group / 2)))) != 0) sum += gradients.at(group, half, odd);
        });
      }
    }
  }
  store_tile<typename V::Element>(sums, params, first_index, first_head, first_row, key);
}

}  // namespace heddle::cuda::attention::bias_tiles
