// A thread takes one vector of the output, or one in each of a few rows when it also sums a bias's gradient.

#include <heddle/cuda/mlp/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/gemm/strip.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace heddle::cuda::mlp {
namespace {

constexpr int kThreads = 256;

/// Each function is x times a weight between 0 and 1. `slope` is that weight's derivative.
struct Weight {
  float value;
  float derivative;
};

/// Returns sigmoid(u), where `slope` is the derivative of u.
HEDDLE_DEVICE Weight sigmoid_of(float u, float derivative) {
  const float value = __fdividef(1, 1 + fast_exp(-u));
  return {value, value * (1 - value) * derivative};
}

HEDDLE_DEVICE Weight weight_of(Function function, float x) {
  constexpr float kHalfSqrt2 = 0.70710678F;
  constexpr float kInverseSqrt2Pi = 0.39894228F;
  constexpr float kCubic = 0.044715F;
  switch (function) {
    case Function::kGelu:
      return {0.5F * (1 + erff(x * kHalfSqrt2)), kInverseSqrt2Pi * fast_exp(-0.5F * x * x)};
    case Function::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u).
      return sigmoid_of(4 * kInverseSqrt2Pi * x * (1 + (kCubic * x * x)),
                        4 * kInverseSqrt2Pi * (1 + (3 * kCubic * x * x)));
    case Function::kRelu:
      return {x > 0 ? 1.F : 0.F, 0};
    case Function::kSilu:
      return sigmoid_of(x, 1);
  }
  return {NAN, NAN};
}

/// These are the gradients of one vector of the gate, and of `up`.
template <int kSize>
struct Gradients {
  Vector<float, kSize> of_x;
  Vector<float, kSize> of_up;
};

/// Computes and stores the vector from `index` of the output, which lies in `row`.
template <typename T, int kSize, bool kIsBackward>
HEDDLE_DEVICE Gradients<kSize> activate_vector(const Params& params, bool is_gated, int64_t index, int64_t row) {
  const int64_t gate = is_gated ? index + (row * params.width) : index;
  const auto x = load_floats<T, kSize>(params.input, gate);
  const auto up = is_gated ? load_floats<T, kSize>(params.input, gate + params.width) : x;
  const auto gradient = kIsBackward ? load_floats<T, kSize>(params.grad_output, index) : x;
  Vector<float, kSize> output;
  Vector<float, kSize> grad_x;
  Vector<float, kSize> grad_up;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const Weight weight = weight_of(params.function, x.values[i]);
    const float factor = is_gated ? up.values[i] : 1;
    output.values[i] = x.values[i] * weight.value * factor;
    grad_x.values[i] = gradient.values[i] * factor * (weight.value + (x.values[i] * weight.derivative));
    grad_up.values[i] = gradient.values[i] * x.values[i] * weight.value;
  }
  if (params.output != nullptr) store_floats<T>(params.output, index, output);
  if constexpr (kIsBackward) {
    store_floats<T>(params.grad_input, gate, grad_x);
    if (is_gated) store_floats<T>(params.grad_input, gate + params.width, grad_up);
  }
  return {grad_x, grad_up};
}

template <typename T, int kSize, bool kIsBackward>
__global__ void __launch_bounds__(kThreads) activation_kernel(const __grid_constant__ Params params) {
  const int64_t index = ((int64_t{block_index()} * kThreads) + thread_index()) * kSize;
  if (index >= params.rows * params.width) return;
  activate_vector<T, kSize, kIsBackward>(params, params.is_gated, index, params.is_gated ? index / params.width : 0);
}

template <typename T, typename Block, bool kIsGated>
__global__ void __launch_bounds__(kThreads) summing_backward_kernel(const __grid_constant__ Params params) {
  const Block block(params.rows, params.width, kSummedRows);
  Gradients<Block::kSize> sums{};
#pragma unroll 1
  for (int64_t row = block.first_row; row < block.end_row; row += Block::kRowsAtOnce) {
    const auto [of_x, of_up] =
        activate_vector<T, Block::kSize, true>(params, kIsGated, (row * params.width) + block.column, row);
    for (int i = 0; i < Block::kSize; ++i) {
      sums.of_x.values[i] += of_x.values[i];
      sums.of_up.values[i] += of_up.values[i];
    }
  }
  float* const part = params.partial_sums + (block.part * params.width * (kIsGated ? 2 : 1));
  block.reduce(sums.of_x, [&](int64_t column, Vector<float, 1> sum) { store_floats<float>(part, column, sum); });
  if (!kIsGated) return;
  block.reduce(sums.of_up,
               [&](int64_t column, Vector<float, 1> sum) { store_floats<float>(part, params.width + column, sum); });
}

}  // namespace

void activate(const Params& params, cudaStream_t stream) {
  const std::initializer_list<const void*> addresses{params.input, params.output, params.grad_output,
                                                     params.grad_input};
  with_float_type(params.type, [&]<typename T>() {
    constexpr int kVector = 16 / sizeof(T);
    const bool aligned = params.width % kVector == 0 && std::ranges::all_of(addresses, [](const void* address) {
                           return reinterpret_cast<uintptr_t>(address) % sizeof(Vector<T, kVector>) == 0;
                         });
    with_flag(aligned, [&]<bool kAligned>() {
      constexpr int kSize = kAligned ? kVector : 1;
      if (params.partial_sums != nullptr) {
        using Block = gemm::Strip<kThreads, kWarpSize, kSize>;
        return with_flag(params.is_gated, [&]<bool kIsGated>() {
          launch("the MLP's backward kernel", summing_backward_kernel<T, Block, kIsGated>,
                 Block::grid(params.rows, params.width, kSummedRows), stream, params);
        });
      }
      const Grid grid{ceil_div<int64_t>(params.rows * params.width / kSize, kThreads), kThreads};
      with_flag(params.grad_output != nullptr, [&]<bool kIsBackward>() {
        launch("the MLP's activation kernel", activation_kernel<T, kSize, kIsBackward>, grid, stream, params);
      });
    });
  });
}

}  // namespace heddle::cuda::mlp
