#pragma once

// The gradient of a float mask. A block owns one tile of it, recomputes dS for every tile of scores that the mask is
// broadcast to, and writes the sum once: no atomics, and no buffer the size of the scores.

#include <heddle/cuda/attention/score_gradients.cuh>
#include <heddle/cuda/attention/tile_walk.cuh>
#include <heddle/cuda/launch.cuh>

namespace heddle::cuda::attention::bias_tiles {

inline constexpr int kSide = kMaskTile;
inline constexpr int kStrips = kSide / kStrip;
inline constexpr int kThreads = kStrips * kWarpSize;

inline Grid grid(const HeadsView& bias, size_t shared_bytes) {
  return {.blocks = int64_t{bias.batch} * bias.heads * ceil_div(bias.rows, kSide) * ceil_div(bias.columns, kSide),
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
HEDDLE_DEVICE void store_tile(Fragment<kSide>& sums, const HeadsView& tensor, int batch, int head, int query, int key) {
  const Lane lane;
  sums.for_each([&](float& sum, int group, int half, int odd) {
    const int row = query + lane.row(half);
    const int column = key + lane.column(group, odd);
    if (row < tensor.rows && column < tensor.columns) tensor.row<Out>(batch, head, row)[column] = static_cast<Out>(sum);
  });
}

/// A block's whole work. The architecture's `operands` take V::kHeadDim channels at a time, at most kMaxChannels:
/// `load(place, channel)` starts to bring Q, K, dO and V of the tile whose corner is warp 0's place, and
/// `multiply(scores, gradients)` adds their two products.
template <typename V, typename Operands>
HEDDLE_DEVICE void sum_tile(const BackwardParams& params, Operands operands) {
  const Geometry& geometry = params.geometry;
  const HeadsView& bias = params.scores.bias;
  // Along each axis the block covers its own index, or all of them where the bias broadcasts.
  int number = block_index();
  const auto covered = [&](int bias_size, int full_size, int step) {
    const int count = ceil_div(bias_size, step);
    const int own = number % count * step;
    number /= count;
    return Range{own, bias_size == 1 ? full_size : own + 1};
  };
  const int key = covered(bias.columns, geometry.max_keys, kSide).begin;
  const Range queries = covered(bias.rows, geometry.max_queries, kSide);
  const Range heads = covered(bias.heads, geometry.heads, 1);
  const Range batch = covered(bias.batch, geometry.sequences, 1);
  const int warp_row = warp_index() * kFragmentRows;

  Fragment<kSide> sums{};
  for (int index = batch.begin; index < batch.end; ++index) {
    const Sequence sequence = geometry.sequence(index);
    for (int head = heads.begin; head < heads.end; ++head) {
      for (int query = queries.begin; query < queries.end; query += kSide) {
        if (!sequence.sees_any({query, query + kSide}, {key, key + kSide})) continue;
        const TileFlags flags = classify_tile<kSide, kSide>(params.scores.mask, sequence, head, query, key);
        if ((flags & kVisible) == 0) continue;
        const uint32_t kept = kept_strips(params.layout, index, head, query, key);
        if (kept == 0) continue;
        const Place<false> place{sequence, head, query + warp_row, key, flags};
        Fragment<kSide> scores{};
        Fragment<kSide> gradients{};
        operands.load(place, 0);
        const TermsByRow terms(*row_terms(params, sequence, head, place.query));
        const auto draws = draw_dropout<V, kSide>(dropout_stream(params, sequence, head), params.dropout, place);
        operands.multiply(scores, gradients);
        for (int channel = V::kHeadDim;
             V::kHeadDim == Operands::kMaxChannels && channel < larger(params.query.columns, params.value.columns);
             channel += V::kHeadDim) {
          operands.load(place, channel);
          operands.multiply(scores, gradients);
        }
        // The bias is added after the soft cap.
        differentiate_scores<V, /*kThroughSoftcap=*/false>(scores, gradients, params, place, terms, draws, [] {});
        sums.for_each([&](float& sum, int group, int half, int odd) {
          if ((kept & (1U << ((warp_index() * kStrips) + (group / 2)))) != 0) sum += gradients.at(group, half, odd);
        });
      }
    }
  }
  if (params.grad_bias_is_float32) {
    store_tile<float>(sums, params.grad_bias, batch.begin, heads.begin, queries.begin + warp_row, key);
  } else {
    store_tile<typename V::Element>(sums, params.grad_bias, batch.begin, heads.begin, queries.begin + warp_row, key);
  }
}

}  // namespace heddle::cuda::attention::bias_tiles
