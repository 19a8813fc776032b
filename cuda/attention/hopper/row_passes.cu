// The passes over query rows before and after the main backward kernel. Both are bound by memory bandwidth.

#include <heddle/cuda/attention/hopper/backward.h>
#include <heddle/cuda/attention/hopper/query_sums.cuh>
#include <heddle/cuda/attention/hopper/work.cuh>
#include <heddle/cuda/attention/score_gradients.cuh>
#include <heddle/cuda/attention/variant.cuh>

namespace heddle::cuda::attention {
namespace {

/// The 64 queries of one head that a block takes. Heads vary fastest, as they do in a projection's output.
struct RowBlock {
  Sequence sequence;
  int head;
  int start;

  HEDDLE_HOST_DEVICE static int per_sequence(const Geometry& geometry) {
    return ceil_div(geometry.max_queries, kQueryPadding) * (kQueryPadding / kWarpgroupRows);
  }

  static Grid grid(const Geometry& geometry) {
    return {.blocks = int64_t{geometry.sequences} * per_sequence(geometry) * geometry.heads, .threads = kWarpgroupSize};
  }

  HEDDLE_DEVICE RowBlock(const Geometry& geometry, int number)
      : sequence(geometry.sequence(number / geometry.heads / per_sequence(geometry))),
        head(number % geometry.heads),
        start(number / geometry.heads % per_sequence(geometry) * kWarpgroupRows) {}

  [[nodiscard]] HEDDLE_DEVICE int warp_start() const { return start + (thread_index() / kWarpSize * kStrip); }
};

/// dO . O for a block's rows, into shared memory. Eight lanes share a row.
template <typename T>
HEDDLE_DEVICE void dot_rows(const BackwardParams& params, const RowBlock& block, float* dots) {
  using Chunk = Vector<T, 8>;
  constexpr int kRowsAtOnce = kWarpgroupSize / 8;
  constexpr int kPasses = kWarpgroupRows / kRowsAtOnce;
  const Sequence& sequence = block.sequence;
  float sums[kPasses] = {};
  for (int column = thread_index() % 8 * 8; column < params.output.columns; column += kPanelColumns) {
    Chunk outputs[kPasses];
    Chunk gradients[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int query = smaller(block.start + (pass * kRowsAtOnce) + (thread_index() / 8), sequence.query_length - 1);
      const auto chunk_of = [&](const HeadsView& tensor) {
        return *reinterpret_cast<const Chunk*>(
            tensor.row<T>(sequence.batch, block.head, sequence.query_offset + query) + column);
      };
      outputs[pass] = chunk_of(params.output);
      gradients[pass] = chunk_of(params.grad_output);
    }
#pragma unroll
    for (int i = 0; i < 8 * kPasses; ++i) {
      sums[i / 8] +=
          static_cast<float>(outputs[i / 8].values[i % 8]) * static_cast<float>(gradients[i / 8].values[i % 8]);
    }
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float dot = sum_over_lanes(sums[pass], 8);
    if (thread_index() % 8 == 0) dots[(pass * kRowsAtOnce) + (thread_index() / 8)] = dot;
  }
}

/// The same where channels come first. Eight lanes share a channel.
template <typename T>
HEDDLE_DEVICE void dot_columns(const BackwardParams& params, const RowBlock& block, float* dots) {
  constexpr int kChannelsAtOnce = kWarpgroupSize / 8;
  __shared__ Vector<float, 8> parts[kChannelsAtOnce][8];
  const int query = block.start + (thread_index() % 8 * 8);
  const int channels = query < block.sequence.query_length ? params.output.columns : 0;
  Vector<float, 8> sums{};
#pragma unroll 4
  for (int channel = thread_index() / 8; channel < channels; channel += kChannelsAtOnce) {
    const auto chunk_of = [&](const HeadsView& tensor) {
      return load_floats<T, 8>(
          tensor.data, tensor.offset(block.sequence.batch, block.head, query) + (channel * tensor.column_stride));
    };
    const Vector<float, 8> outputs = chunk_of(params.output);
    const Vector<float, 8> gradients = chunk_of(params.grad_output);
    for (int i = 0; i < 8; ++i) sums.values[i] += outputs.values[i] * gradients.values[i];
  }
  parts[thread_index() / 8][thread_index() % 8] = sums;
  __syncthreads();
  if (thread_index() >= kWarpgroupRows) return;
  float dot = 0;
  for (const auto& part : parts) dot += part[thread_index() / 8].values[thread_index() % 8];
  dots[thread_index()] = dot;
}

template <typename V>
__global__ void __launch_bounds__(kWarpgroupSize) prepare_kernel(const __grid_constant__ BackwardParams params) {
  const RowBlock block(params.geometry, block_index());
  const Sequence& sequence = block.sequence;
  if (block.start >= ceil_div(sequence.query_length, kQueryPadding) * kQueryPadding) return;

  const int row = thread_index();
  const bool exists = row < kWarpgroupRows && block.start + row < sequence.query_length;
  const auto read = [&](const HeadsView& tensor, float otherwise) {
    if (!exists || tensor.data == nullptr) return otherwise;
    return *tensor.row<float>(sequence.batch, block.head, sequence.query_offset + block.start + row);
  };
  const float row_max = read(params.row_max, 0);
  const float log_sum = read(params.row_log_sum, -kInfinity);
  const float grad_lse = read(params.grad_lse, 0);

  __shared__ float dots[kWarpgroupRows];
  using T = typename V::Element;
  V::kChannelsFirst ? dot_columns<T>(params, block, dots) : dot_rows<T>(params, block, dots);
  __syncthreads();
  if (row < kWarpgroupRows) {
    RowTerms& terms = *row_terms(params, sequence, block.head, block.start + row);
    const bool sees_nothing = log_sum == -kInfinity;
    const bool huge = fabsf(row_max) > kHugeScore;
    terms.log2_sum[row % kStrip] = sees_nothing ? kInfinity : ((huge ? 0 : row_max) + log_sum) * kLog2E;
    terms.delta[row % kStrip] = sees_nothing ? 0 : dots[row] - grad_lse;
    terms.shift[row % kStrip] = huge ? row_max : 0;
  }

  if (params.plan.query_gradient != QueryGradient::kAtomic) return;
  const int64_t strip = row_strip(params.geometry, sequence, block.head, block.warp_start());
  for (int channel = 0; channel < V::kHeadDim; channel += kPanelColumns) {
    warp_sums<V::kHeadDim>(params, strip, channel).write({});
  }
}

template <typename V>
__global__ void __launch_bounds__(kWarpgroupSize) convert_kernel(const __grid_constant__ BackwardParams params) {
  // Last rows first: the main kernel has left them in the cache.
  const RowBlock block(params.geometry, static_cast<int>(gridDim.x) - 1 - block_index());
  if (block.start >= block.sequence.query_length) return;
  __shared__ Staging staging[kWarpgroupWarps];
  const int warp = thread_index() / kWarpSize;
  const int64_t strip = row_strip(params.geometry, block.sequence, block.head, block.warp_start());
  for (int channel = 0; channel < params.grad_query.columns; channel += kPanelColumns) {
    WarpSums::Values sums{};
    warp_sums<V::kHeadDim>(params, strip, channel).add_to(sums);
    sums.scale(params.scores.scale);
    store_query_rows<V>(sums, staging[warp], params.grad_query, block.sequence, block.head, block.warp_start(),
                        channel);
  }
}

/// Neither pass depends on what happens to scores.
template <typename V>
using RowVariant = Variant<typename V::Element, V::kHeadDim, false, ScoreKind::kPlain, V::kChannelsFirst>;

}  // namespace

void prepare_rows(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    launch("attention's row pass", prepare_kernel<RowVariant<V>>, RowBlock::grid(params.geometry), stream, params);
  });
}

void convert_query_sums(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    launch("attention's dQ conversion", convert_kernel<RowVariant<V>>, RowBlock::grid(params.geometry), stream, params);
  });
}

}  // namespace heddle::cuda::attention
