#pragma once

// The backward preprocess computes each query's LSE and delta = dO . O, and zeroes the dQ accumulator, as in
// FlashAttention-2 (Dao, 2023). A warp takes a strip of queries. Every architecture uses this code.

#include <heddle/cuda/attention/common/row_block.cuh>
#include <heddle/cuda/attention/common/score_gradients.cuh>

namespace heddle::cuda::attention {
namespace detail {

/// The location of 16 queries, small enough for the few registers that a spare warp has.
struct RowStrip {
  int batch;
  int head;
  int row;     ///< its first row in the tensors
  int rows;    ///< the rows from there to the sequence's end
  int number;  ///< its index in backward's per-query buffers
};

/// Gives lane n the delta of the strip's n-th row. `kLanes` lanes share a row, and each has as many loads in flight.
template <typename T, int kLanes>
HEDDLE_DEVICE float delta_of_rows(const BackwardParams& params, const RowStrip& strip) {
  constexpr int kChunk = 16 / sizeof(T);
  constexpr int kRowsAtOnce = kWarpSize / kLanes;
  constexpr int kPasses = kStrip / kRowsAtOnce;
  float dots[kPasses] = {};
#pragma unroll 1
  for (int column = Lane().index % kLanes * kChunk; column < params.output.columns; column += kLanes * kChunk) {
    Vector<T, kChunk> outputs[kPasses];
    Vector<T, kChunk> gradients[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = strip.row + smaller((pass * kRowsAtOnce) + (Lane().index / kLanes), strip.rows - 1);
      const auto read = [&](const HeadsView& tensor) {
        const T* source = tensor.row<T>(strip.batch, strip.head, row) + column;
        return kLanes * sizeof(uint4) < 128 ? load_with_neighbours(source) : load_vector<T, kChunk>(source);
      };
      outputs[pass] = read(params.output);
      gradients[pass] = read(params.grad_output);
    }
#pragma unroll
    for (int i = 0; i < kPasses * kChunk; ++i) {
      dots[i / kChunk] += static_cast<float>(outputs[i / kChunk].values[i % kChunk]) *
                          static_cast<float>(gradients[i / kChunk].values[i % kChunk]);
    }
  }
  const int lane = Lane().index;
  float own = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float dot = __shfl_sync(kAllLanes, sum_over_lanes(dots[pass], kLanes), lane % kRowsAtOnce * kLanes);
    if (lane / kRowsAtOnce == pass) own = dot;
  }
  return own;
}

/// `delta_of_rows` for channels-first tensors. Two lanes share a channel, each with eight of the rows.
template <typename T>
HEDDLE_DEVICE float delta_of_columns(const BackwardParams& params, const RowStrip& strip) {
  const int lane = Lane().index;
  const int query = lane / 16 * 8;
  const int channels = query < strip.rows ? params.output.columns : 0;
  Vector<float, 8> dots{};
#pragma unroll 2
  for (int channel = lane % 16; channel < channels; channel += 16) {
    const auto chunk_of = [&](const HeadsView& tensor) {
      return load_floats<T, 8>(
          tensor.data, tensor.offset(strip.batch, strip.head, strip.row + query) + (channel * tensor.column_stride));
    };
    const Vector<float, 8> outputs = chunk_of(params.output);
    const Vector<float, 8> gradients = chunk_of(params.grad_output);
    for (int i = 0; i < 8; ++i) dots.values[i] += outputs.values[i] * gradients.values[i];
  }
  float own = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float dot = sum_over_lanes(dots.values[i], 16);
    if (lane % 8 == i) own = dot;
  }
  return __shfl_sync(kAllLanes, own, (lane / 8 * 16) + (lane % 8));
}

/// Returns to lane n, of the first 16, what it has written for the strip's n-th row.
template <typename T, bool kChannelsFirst, int kLanes>
HEDDLE_DEVICE RowLseDelta preprocess_strip(const BackwardParams& params, const RowStrip& strip, int head_dim) {
  const auto read = [&](const HeadsView& tensor, float otherwise) {
    const int row = Lane().index % kStrip;
    return row < strip.rows ? *tensor.row<float>(strip.batch, strip.head, strip.row + row) : otherwise;
  };
  // The upper lanes read the maximum meanwhile, which saves a register.
  const float log_sum = Lane().index < kStrip ? read(params.row_log_sum, -kInfinity) : read(params.row_max, 0);
  float delta = 0;
  if (strip.rows > 0) {
    if constexpr (kChannelsFirst) {
      delta = delta_of_columns<T>(params, strip);
    } else {
      delta = delta_of_rows<T, kLanes>(params, strip);
    }
  }
  if (params.grad_lse.data != nullptr) delta -= read(params.grad_lse, 0);
  const float row_max = __shfl_down_sync(kAllLanes, log_sum, kStrip);

  const int row = Lane().index;
  if (params.plan.query_gradient == QueryGradient::kAtomic) {
    auto* const accumulator =
        reinterpret_cast<float4*>(params.accumulators + (int64_t{strip.number} * kStrip * head_dim));
    for (int i = row; i < kStrip * head_dim / 4; i += kWarpSize) accumulator[i] = {};
  }
  if (row >= kStrip) return {};
  const RowLseDelta own{Normalizer::of<T>(row_max, log_sum), log_sum == -kInfinity ? 0 : delta};
  LseDelta& lse_delta = reinterpret_cast<LseDelta*>(params.lse_delta)[strip.number];
  lse_delta.lse_log2[row] = own.lse_log2;
  lse_delta.delta[row] = own.delta;
  lse_delta.shift[row] = own.shift;
  return own;
}

}  // namespace detail

/// Has a warp fill the LseDelta of `count` strips of a block, from its `first`, and zero their dQ accumulator if dQ is
/// atomic. With 8 `kLanes` to a row it is fastest, and with 4 it fits in a spare warp's registers. Returns the
/// last strip's n-th row to lane n.
template <typename T, bool kChannelsFirst, int kLanes>
HEDDLE_DEVICE RowLseDelta preprocess_strips(const BackwardParams& params, const RowBlock& block, int first, int count,
                                            int head_dim) {
  const Sequence& sequence = block.sequence;
  const int query = block.start + (first * kStrip);
  detail::RowStrip strip{sequence.batch, block.head, sequence.query_offset + query, sequence.query_length - query,
                         static_cast<int>(row_strip(params.geometry, sequence, block.head, query))};
  RowLseDelta last;
#pragma unroll 1
  do {
    // Without this, the compiler keeps a running address for each tensor.
    asm volatile("" : "+r"(strip.batch), "+r"(strip.head), "+r"(strip.row), "+r"(strip.rows), "+r"(strip.number));
    last = detail::preprocess_strip<T, kChannelsFirst, kLanes>(params, strip, head_dim);
    strip.row += kStrip;
    strip.rows -= kStrip;
  } while (++strip.number % count != 0);
  return last;
}

}  // namespace heddle::cuda::attention
