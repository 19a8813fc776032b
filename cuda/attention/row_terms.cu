// What a backward pass needs to know of each query, on every architecture.

#include <heddle/cuda/attention/launch.h>
#include <heddle/cuda/attention/row_block.cuh>
#include <heddle/cuda/attention/score_gradients.cuh>

namespace heddle::cuda::attention {
namespace {

/// dO . O for a block's rows, into shared memory. Eight lanes share a row.
template <typename T>
HEDDLE_DEVICE void dot_rows(const BackwardParams& params, const RowBlock& block, float* dots) {
  constexpr int kChunk = 16 / sizeof(T);
  using Chunk = Vector<T, kChunk>;
  constexpr int kRowsAtOnce = RowBlock::kThreads / 8;
  constexpr int kPasses = RowBlock::kRows / kRowsAtOnce;
  const Sequence& sequence = block.sequence;
  float sums[kPasses] = {};
  for (int column = thread_index() % 8 * kChunk; column < params.output.columns; column += 8 * kChunk) {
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
    for (int i = 0; i < kChunk * kPasses; ++i) {
      sums[i / kChunk] += static_cast<float>(outputs[i / kChunk].values[i % kChunk]) *
                          static_cast<float>(gradients[i / kChunk].values[i % kChunk]);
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
  constexpr int kChannelsAtOnce = RowBlock::kThreads / 8;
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
  if (thread_index() >= RowBlock::kRows) return;
  float dot = 0;
  for (const auto& part : parts) dot += part[thread_index() / 8].values[thread_index() % 8];
  dots[thread_index()] = dot;
}

template <typename T>
__global__ void __launch_bounds__(RowBlock::kThreads)
    prepare_kernel(const __grid_constant__ BackwardParams params, int head_dim) {
  if (block_index() == 0 && thread_index() == 0) *params.work_counter = 0;
  const RowBlock block(params.geometry, block_index());
  const Sequence& sequence = block.sequence;
  if (block.start >= ceil_div(sequence.query_length, kQueryPadding) * kQueryPadding) return;

  const int row = thread_index();
  const bool exists = row < RowBlock::kRows && block.start + row < sequence.query_length;
  const auto read = [&](const HeadsView& tensor, float otherwise) {
    if (!exists || tensor.data == nullptr) return otherwise;
    return *tensor.row<float>(sequence.batch, block.head, sequence.query_offset + block.start + row);
  };
  const float row_max = read(params.row_max, 0);
  const float log_sum = read(params.row_log_sum, -kInfinity);
  const float grad_lse = read(params.grad_lse, 0);

  __shared__ float dots[RowBlock::kRows];
  sizeof(T) == 2 && params.channels_first ? dot_columns<T>(params, block, dots) : dot_rows<T>(params, block, dots);
  __syncthreads();
  if (row < RowBlock::kRows) {
    RowTerms& terms = *row_terms(params, sequence, block.head, block.start + row);
    const bool sees_nothing = log_sum == -kInfinity;
    // In float32, any maximum would cost the sum beside it some of its digits.
    const bool huge = sizeof(T) == 4 || fabsf(row_max) > kHugeScore;
    terms.log2_sum[row % kStrip] = sees_nothing ? kInfinity : ((huge ? 0 : row_max) + log_sum) * kLog2E;
    terms.delta[row % kStrip] = sees_nothing ? 0 : dots[row] - grad_lse;
    terms.shift[row % kStrip] = huge ? row_max : 0;
  }

  if (params.plan.query_gradient != QueryGradient::kAtomic) return;
  const int64_t strip = row_strip(params.geometry, sequence, block.head, block.warp_start());
  auto* const sums = reinterpret_cast<float4*>(params.sums + (strip * kStrip * head_dim));
  for (int i = lane_index(); i < kStrip * head_dim / 4; i += kWarpSize) sums[i] = {};
}

}  // namespace

void prepare_rows(const BackwardParams& params, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    launch("attention's row pass", prepare_kernel<T>, RowBlock::grid(params.geometry), stream, params,
           params.padded_head_dim());
  });
}

}  // namespace heddle::cuda::attention
