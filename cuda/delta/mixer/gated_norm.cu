// A few neighbouring lanes hold a row, which is one head of one token. All blocks are resident, and take turns at the
// rows, so that a thread reads its part of the weight once, and sums that part's gradient in registers.

#include <heddle/cuda/delta/mixer/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/delta/mixer/elements.cuh>
#include <heddle/cuda/float8/passes.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <bit>

namespace heddle::cuda::delta {
namespace {

constexpr int kThreads = 256;
constexpr int kForwardBlocksPerSm = 5;
constexpr int kBackwardBlocksPerSm = 3;
constexpr int kSize = kRowAlignment;
static_assert(kMaxNormWidth <= kWarpSize * kSize && kMaxNormWidth <= kThreads);

using Floats = Vector<float, kSize>;

int lanes_per_row(const GatedNormParams& params) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(params.width / kSize)));
}

Grid grid_of(const GatedNormParams& params, int blocks_per_sm) {
  const int steps = ceil_div(params.tokens * params.heads, kThreads / lanes_per_row(params));
  return {std::min(steps, blocks_per_sm * sm_count()), kThreads};
}

/// A thread's part of one row after another. A thread past the rows or the width has zeros, and joins the shuffles.
template <typename T>
class RowPart {
 public:
  HEDDLE_DEVICE RowPart(const GatedNormParams& params, int lanes)
      : params_(params), lanes_(lanes), column_(thread_index() % lanes * kSize) {
    if (column_ >= params.width) return;
    for (int i = 0; i < kSize; ++i) weight.values[i] = params.weight[column_ + i];
  }

  /// Takes the rows of every `kTokenStep`-th token.
  template <int kTokenStep = 1, typename Step>
  HEDDLE_DEVICE void for_each_row(Step step) {
    const int rows = ceil_div(params_.tokens, kTokenStep) * params_.heads;
    const int at_once = kThreads / lanes_;
    const int own = thread_index() / lanes_;
#pragma unroll 1
    for (int first = block_index() * at_once; first < rows; first += static_cast<int>(gridDim.x) * at_once) {
      token_ = (first + own) / params_.heads * kTokenStep;
      channel_ = ((first + own) % params_.heads * params_.width) + column_;
      is_inside_ = first + own < rows && column_ < params_.width;
      step();
    }
  }

  [[nodiscard]] HEDDLE_DEVICE Packed<T, kSize> load(const void* matrix, int64_t stride) const {
    if (!is_inside_) return {};
    return Packed<T, kSize>::load(matrix, (token_ * stride) + channel_);
  }

  HEDDLE_DEVICE void store(void* matrix, int64_t stride, const Floats& values) const {
    if (is_inside_) Packed<T, kSize>::store(matrix, (token_ * stride) + channel_, values);
  }

  HEDDLE_DEVICE void write(auto& writer, int64_t stride, const Floats& values) const {
    if (is_inside_) writer.write((token_ * stride) + channel_, float8::as_bfloat16(values));
  }

  /// Returns the mean of `left * right` over the row.
  [[nodiscard]] HEDDLE_DEVICE float mean_product(const Floats& left, const Floats& right) const {
    float sum = 0;
    for (int i = 0; i < kSize; ++i) sum += left.values[i] * right.values[i];
    return __fdividef(sum_over_lanes(sum, lanes_), static_cast<float>(params_.width));
  }

  /// Divides the row by its RMS, and returns the inverse of that.
  HEDDLE_DEVICE float normalize(Floats& row) const {
    const float mean_square = mean_product(row, row);
    const float inverse_rms = is_inside_ ? rsqrtf(mean_square + params_.epsilon) : 0;
    for (float& value : row.values) value *= inverse_rms;
    return inverse_rms;
  }

  Floats weight = {};

 private:
  const GatedNormParams& params_;
  const int lanes_;
  const int column_;
  int token_ = 0;
  int channel_ = 0;
  bool is_inside_ = false;
};

template <typename T>
HEDDLE_DEVICE Floats output_of(const GatedNormParams& params, const RowPart<T>& part) {
  const auto input = part.load(params.input, params.heads * params.width);
  const auto gate = part.load(params.gate, params.gate_stride);
  Floats row = input.floats();
  part.normalize(row);
  for (int i = 0; i < kSize; ++i) row.values[i] *= part.weight.values[i] * Silu(gate.floats().values[i]).value;
  return row;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm)
    gated_norm_kernel(const __grid_constant__ GatedNormParams params, int lanes) {
  RowPart<T> part(params, lanes);
  part.for_each_row([&] { part.store(params.output, params.heads * params.width, output_of(params, part)); });
}

template <float8::Pass kPass>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm)
    gated_norm_float8_kernel(const __grid_constant__ GatedNormParams params, int lanes,
                             const __grid_constant__ float8::Copies copies) {
  if (!float8::begin_pass<kPass>(copies)) return;
  float8::PlainWriter<float8::Type::kE4m3, kPass> writer(copies);
  RowPart<__nv_bfloat16> part(params, lanes);
  part.for_each_row<row_step(kPass)>([&] {
    const Floats output = output_of(params, part);
    if (kPass == float8::Pass::kCast && params.output != nullptr) part.store(params.output, copies.width, output);
    part.write(writer, copies.width, output);
  });
  writer.finish();
}

/// Adds up the threads' parts of the weight's gradient, in a fixed order.
HEDDLE_DEVICE void leave_weight_sums(const Floats& own, int lanes, int width, float* sums) {
  __shared__ Floats parts[kThreads];
  parts[thread_index()] = own;
  __syncthreads();  // All parts are written.
  const int column = thread_index();
  if (column >= width) return;
  float sum = 0;
  for (int thread = column / kSize; thread < kThreads; thread += lanes) sum += parts[thread].values[column % kSize];
  sums[(block_index() * width) + column] = sum;
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm)
    gated_norm_backward_kernel(const __grid_constant__ GatedNormParams params,
                               const __grid_constant__ GatedNormGradients gradients, int lanes) {
  const int stride = params.heads * params.width;
  RowPart<T> part(params, lanes);
  Floats grad_weight{};
  part.for_each_row([&] {
    const auto input = part.load(params.input, stride);
    const auto gate = part.load(params.gate, params.gate_stride);
    const auto grad_output = part.load(gradients.output, stride);
    Floats row = input.floats();
    const float inverse_rms = part.normalize(row);
    Floats grad_row;
    Floats grad_gate;
    for (int i = 0; i < kSize; ++i) {
      const Silu silu(gate.floats().values[i]);
      const float gradient = grad_output.floats().values[i];
      grad_weight.values[i] += gradient * row.values[i] * silu.value;
      grad_gate.values[i] = gradient * row.values[i] * part.weight.values[i] * silu.derivative;
      grad_row.values[i] = gradient * part.weight.values[i] * silu.value;
    }
    part.store(gradients.gate, gradients.gate_stride, grad_gate);
    const float along_row = part.mean_product(grad_row, row);
    for (int i = 0; i < kSize; ++i) {
      grad_row.values[i] = (grad_row.values[i] - (row.values[i] * along_row)) * inverse_rms;
    }
    part.store(gradients.input, stride, grad_row);
  });
  if (gradients.weight_sums != nullptr) leave_weight_sums(grad_weight, lanes, params.width, gradients.weight_sums);
}

}  // namespace

void forward(const GatedNormParams& params, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    launch("the gated norm's kernel", gated_norm_kernel<T>, grid_of(params, kForwardBlocksPerSm), stream, params,
           lanes_per_row(params));
  });
}

void forward_to_float8(const GatedNormParams& params, const float8::Copies& copies, cudaStream_t stream) {
  float8::run_passes(copies, stream, [&]<float8::Pass kPass>() {
    launch("the gated norm's kernel in FP8", gated_norm_float8_kernel<kPass>,
           float8::grid_of(kPass, grid_of(params, kForwardBlocksPerSm).blocks, kThreads), stream, params,
           lanes_per_row(params), copies);
  });
}

int partial_rows(const GatedNormParams& params) {
  return static_cast<int>(grid_of(params, kBackwardBlocksPerSm).blocks);
}

void backward(const GatedNormParams& params, const GatedNormGradients& gradients, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    launch("the gated norm's backward kernel", gated_norm_backward_kernel<T>, grid_of(params, kBackwardBlocksPerSm),
           stream, params, gradients, lanes_per_row(params));
  });
}

}  // namespace heddle::cuda::delta
