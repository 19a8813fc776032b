// A warp takes a row and passes over it more than once. Only the first pass reaches memory and the rest hit the cache,
// so one kernel serves every width.

#include <heddle/cuda/norm/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <initializer_list>

namespace heddle::cuda::norm {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerSm = 4;  // In backward, the rows of so many blocks fit in an SM's cache together.

template <typename InputType, typename NarrowType, typename ParameterType, int kVectorSize>
struct Variant {
  using Input = InputType;
  using Narrow = NarrowType;
  using Parameter = ParameterType;
  static constexpr int kSize = kVectorSize;
};

/// Calls `visit(column)` for the lane's vectors of a row.
template <int kSize, typename Visit>
HEDDLE_DEVICE void for_each_column(int64_t width, Visit visit) {
#pragma unroll 4
  for (int column = lane_index() * kSize; column < width; column += kWarpSize * kSize) visit(column);
}

/// Measured from its first entry, a constant row has its exact mean, and a large offset costs no digits.
template <typename V>
HEDDLE_DEVICE float origin_of_row(const Problem& problem, int64_t start) {
  return problem.subtracts_mean ? load_floats<typename V::Input, 1>(problem.input, start).values[0] : 0;
}

template <typename V>
HEDDLE_DEVICE Vector<float, V::kSize> load_weight(const Problem& problem, int column) {
  auto weight = load_floats<typename V::Parameter, V::kSize>(problem.weight, column);
  for (float& value : weight.values) value += problem.weight_offset;
  return weight;
}

template <typename V>
__global__ void __launch_bounds__(kThreads) norm_forward_kernel(const ForwardParams params) {
  constexpr int kSize = V::kSize;
  const int64_t row = (int64_t{block_index()} * kWarps) + warp_index();
  if (row >= params.rows) return;
  const int64_t start = row * params.width;
  const auto input = [&](int column) { return load_floats<typename V::Input, kSize>(params.input, start + column); };
  const auto average = [&](auto term) {
    float sum = 0;
    for_each_column<kSize>(params.width, [&](int column) {
      for (const float x : input(column).values) sum += term(x);
    });
    return sum_over_lanes(sum, kWarpSize) / static_cast<float>(params.width);
  };

  const float origin = origin_of_row<V>(params, start);
  const float offset = params.subtracts_mean ? average([&](float x) { return x - origin; }) : 0;
  const auto centered = [&](float x) { return (x - origin) - offset; };
  const float inverse_std = rsqrtf(average([&](float x) { return centered(x) * centered(x); }) + params.epsilon);
  if (lane_index() == 0) reinterpret_cast<float2*>(params.stats)[row] = {offset, inverse_std};

  for_each_column<kSize>(params.width, [&](int column) {
    auto values = input(column);
    const auto weight = load_weight<V>(params, column);
    Vector<float, kSize> bias{};
    if (params.bias != nullptr) bias = load_floats<typename V::Parameter, kSize>(params.bias, column);
    for (int i = 0; i < kSize; ++i) {
      values.values[i] = (centered(values.values[i]) * inverse_std * weight.values[i]) + bias.values[i];
    }
    if (params.output != nullptr) store_floats<typename V::Input>(params.output, start + column, values);
    if (params.narrow_output != nullptr) store_floats<typename V::Narrow>(params.narrow_output, start + column, values);
  });
}

/// The gradient of one entry needs this much of its row.
struct RowSummary {
  float origin;
  float offset;
  float inverse_std;
  float mean_gradient;  ///< the mean gradient of the normalized entries
  float mean_product;   ///< the mean product of the normalized entries and their gradients

  [[nodiscard]] HEDDLE_DEVICE float normalize(float x) const { return ((x - origin) - offset) * inverse_std; }
};

template <typename V>
HEDDLE_DEVICE RowSummary summarize_row(const BackwardParams& params, int64_t row) {
  constexpr int kSize = V::kSize;
  const int64_t start = row * params.width;
  const float2 stats = reinterpret_cast<const float2*>(params.stats)[row];
  RowSummary summary{origin_of_row<V>(params, start), stats.x, stats.y, 0, 0};
  for_each_column<kSize>(params.width, [&](int column) {
    const auto input = load_floats<typename V::Input, kSize>(params.input, start + column);
    const auto gradient = load_floats<typename V::Narrow, kSize>(params.grad_output, start + column);
    const auto weight = load_weight<V>(params, column);
    for (int i = 0; i < kSize; ++i) {
      summary.mean_gradient += gradient.values[i] * weight.values[i];
      summary.mean_product += gradient.values[i] * weight.values[i] * summary.normalize(input.values[i]);
    }
  });
  summary.mean_gradient = sum_over_lanes(summary.mean_gradient, kWarpSize) / static_cast<float>(params.width);
  if (!params.subtracts_mean) summary.mean_gradient = 0;
  summary.mean_product = sum_over_lanes(summary.mean_product, kWarpSize) / static_cast<float>(params.width);
  return summary;
}

/// Writes the input's gradient for one vector of columns of `count` rows, and adds to the block's partial sums.
template <typename V>
HEDDLE_DEVICE void differentiate_columns(const BackwardParams& params, const RowSummary* summaries, int64_t first_row,
                                         int count, int column) {
  constexpr int kSize = V::kSize;
  const int64_t partial = (int64_t{block_index()} * 2 * params.width) + column;
  const auto weight = load_weight<V>(params, column);
  Vector<float, kSize> grad_weight{};
  Vector<float, kSize> grad_bias{};
  if (params.partial_sums != nullptr && first_row > int64_t{block_index()} * kWarps) {
    grad_weight = load_floats<float, kSize>(params.partial_sums, partial);
    grad_bias = load_floats<float, kSize>(params.partial_sums, partial + params.width);
  }
#pragma unroll 2
  for (int row = 0; row < count; ++row) {
    const RowSummary summary = summaries[row];
    const int64_t index = ((first_row + row) * params.width) + column;
    const auto input = load_floats<typename V::Input, kSize>(params.input, index);
    auto gradient = load_floats<typename V::Narrow, kSize>(params.grad_output, index);
    for (int i = 0; i < kSize; ++i) {
      const float normalized = summary.normalize(input.values[i]);
      float& value = gradient.values[i];
      grad_weight.values[i] += value * normalized;
      grad_bias.values[i] += value;
      value = ((value * weight.values[i]) - summary.mean_gradient - (normalized * summary.mean_product)) *
              summary.inverse_std;
    }
    if (params.grad_input != nullptr) store_floats<typename V::Input>(params.grad_input, index, gradient);
  }
  if (params.partial_sums == nullptr) return;
  store_floats<float>(params.partial_sums, partial, grad_weight);
  store_floats<float>(params.partial_sums, partial + params.width, grad_bias);
}

// A block takes a row for each warp, first along the rows and then down the columns.
template <typename V>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) norm_backward_kernel(const BackwardParams params) {
  __shared__ RowSummary summaries[kWarps];
  const int warp = warp_index();
  for (int64_t first_row = int64_t{block_index()} * kWarps; first_row < params.rows;
       first_row += int64_t{gridDim.x} * kWarps) {
    const int count = params.rows - first_row < kWarps ? static_cast<int>(params.rows - first_row) : kWarps;
    if (warp < count) {
      const RowSummary summary = summarize_row<V>(params, first_row + warp);
      if (lane_index() == 0) summaries[warp] = summary;
    }
    __syncthreads();  // The summaries are written.
    for (int column = thread_index() * V::kSize; column < params.width; column += kThreads * V::kSize) {
      differentiate_columns<V>(params, summaries, first_row, count, column);
    }
    __syncthreads();  // The summaries have been read.
  }
}

/// Calls `body<Variant>()`, with vectors if the width and all the addresses allow them.
template <typename Body>
void with_variant(const Problem& problem, std::initializer_list<const void*> addresses, Body body) {
  constexpr int kSize = 4;
  const bool aligned = problem.width % kSize == 0 && std::ranges::all_of(addresses, [](const void* address) {
                         return reinterpret_cast<uintptr_t>(address) % sizeof(Vector<float, kSize>) == 0;
                       });
  with_flag(aligned, [&]<bool kAligned>() {
    with_float_type(problem.narrow_type, [&]<typename Narrow>() {
      const auto run = [&]<typename Input, typename Parameter>() {
        body.template operator()<Variant<Input, Narrow, Parameter, kAligned ? kSize : 1>>();
      };
      if (problem.type == ElementType::kFloat32) return run.template operator()<float, float>();
      if (problem.parameter_type == ElementType::kFloat32) return run.template operator()<Narrow, float>();
      run.template operator()<Narrow, Narrow>();
    });
  });
}

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  const Grid grid{.blocks = ceil_div<int64_t>(params.rows, kWarps), .threads = kThreads};
  with_variant(
      params, {params.input, params.weight, params.bias, params.output, params.narrow_output},
      [&]<typename V>() { launch("the norm's forward kernel", norm_forward_kernel<V>, grid, stream, params); });
}

int backward_blocks(int64_t rows) {
  return static_cast<int>(std::min(ceil_div<int64_t>(rows, kWarps), int64_t{kBlocksPerSm} * sm_count()));
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  const Grid grid{.blocks = backward_blocks(params.rows), .threads = kThreads};
  with_variant(params, {params.input, params.weight, params.grad_output, params.grad_input}, [&]<typename V>() {
    launch("the norm's backward kernel", norm_backward_kernel<V>, grid, stream, params);
  });
}

}  // namespace heddle::cuda::norm
