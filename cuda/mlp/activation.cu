// A thread takes one vector of the output, or one in each of a few rows when it also sums a bias's gradient.

#include <heddle/cuda/mlp/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/gemm/strip.cuh>
#include <heddle/cuda/mlp/functions.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <initializer_list>

namespace heddle::cuda::mlp {
namespace {

constexpr int kThreads = 256;

/// Computes and stores the vector from `index` of the output, which lies in `row`.
template <typename T, int kSize, bool kIsBackward>
HEDDLE_DEVICE Activated<kSize> activate_vector(const Params& params, bool is_gated, int64_t index, int64_t row) {
  const int64_t gate = is_gated ? index + (row * params.width) : index;
  const auto x = load_floats<T, kSize>(params.input, gate);
  const auto up = is_gated ? load_floats<T, kSize>(params.input, gate + params.width) : x;
  const auto gradient = kIsBackward ? load_floats<T, kSize>(params.grad_output, index) : x;
  const Activated<kSize> result = activated(params.function, is_gated, x, up, gradient);
  if (params.output != nullptr) store_floats<T>(params.output, index, result.output);
  if constexpr (kIsBackward) {
    store_floats<T>(params.grad_input, gate, result.grad_x);
    if (is_gated) store_floats<T>(params.grad_input, gate + params.width, result.grad_up);
  }
  return result;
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
  Activated<Block::kSize> sums{};
#pragma unroll 1
  for (int64_t row = block.first_row; row < block.end_row; row += Block::kRowsAtOnce) {
    const auto result =
        activate_vector<T, Block::kSize, true>(params, kIsGated, (row * params.width) + block.column, row);
    for (int i = 0; i < Block::kSize; ++i) {
      sums.grad_x.values[i] += result.grad_x.values[i];
      sums.grad_up.values[i] += result.grad_up.values[i];
    }
  }
  float* const part = params.partial_sums + (block.part * params.width * (kIsGated ? 2 : 1));
  block.reduce(sums.grad_x, [&](int64_t column, Vector<float, 1> sum) { store_floats<float>(part, column, sum); });
  if (!kIsGated) return;
  block.reduce(sums.grad_up,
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
