#include <heddle/cuda/rotary/row.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <initializer_list>

namespace heddle::cuda::rotary {
namespace {

template <typename V>
__global__ void __launch_bounds__(kThreads)
    rotary_kernel(const __grid_constant__ Params params, int lanes, float direction) {
  const RowPart<V> part(params, lanes, (int64_t{block_index()} * (kThreads / lanes)) + (thread_index() / lanes));
  Held x = part.load(params.input);
  if (params.weight != nullptr) {
    part.normalize(x);
    x = part.weighted(x, params.weight);
  }
  part.store(params.output, part.rotated(x, direction));
}

/// A lane has the same columns in each row, and sums the weight's gradient for those as it goes.
template <typename V>
__global__ void __launch_bounds__(kThreads, V::kSize > 1 ? 3 : 1)
    qk_norm_backward_kernel(const __grid_constant__ BackwardParams params, int lanes) {
  const int rows = kThreads / lanes;
  const int own = thread_index() / lanes;
  Held grad_weight{};
  const auto add = [&](int i, float term) { grad_weight.values[i] += term; };
  for (int64_t first = int64_t{block_index()} * rows; first < count_rows(params.input);
       first += int64_t{gridDim.x} * rows) {
    const RowPart<V> part(params, lanes, first + own);
    const Held x = part.load(params.input);
    const Held gradient = part.rotated(part.load(params.grad_output), -1);
    part.store(params.output, part.through_norm(gradient, x, params.weight, add));
  }

  __shared__ __align__(32) float by_row[kThreads * kHeld];
  const int width = params.input.columns;
  RowPart<V>(params, lanes, 0).store(by_row + (own * width), grad_weight);
  __syncthreads();
  for (int column = thread_index(); params.partial_sums != nullptr && column < width; column += kThreads) {
    float sum = 0;
    for (int row = 0; row < rows; ++row) sum += by_row[(row * width) + column];
    params.partial_sums[(int64_t{block_index()} * width) + column] = sum;
  }
}

/// Calls `body<Variant>()`, with vectors of 16 bytes if the sizes and all the addresses allow them.
template <typename Body>
void with_variant(const Params& params, std::initializer_list<HeadsView> tensors, Body body) {
  with_float_type(params.type, [&]<typename T>() {
    constexpr int kSize = 16 / sizeof(T);
    const auto is_aligned = [](const HeadsView& view, size_t element_bytes) {
      return reinterpret_cast<uintptr_t>(view.data) % (kSize * element_bytes) == 0 && view.columns % kSize == 0 &&
             view.batch_stride % kSize == 0 && view.head_stride % kSize == 0 && view.row_stride % kSize == 0;
    };
    const bool aligned =
        std::ranges::all_of(tensors, [&](const HeadsView& view) { return is_aligned(view, sizeof(T)); }) &&
        is_aligned(params.cos, sizeof(float)) && is_aligned(params.sin, sizeof(float)) &&
        reinterpret_cast<uintptr_t>(params.weight) % sizeof(Vector<float, kSize>) == 0;
    with_flag(aligned, [&]<bool kAligned>() {
      with_flag(params.interleaved, [&]<bool kInterleaved>() {
        body.template operator()<Variant<T, kAligned ? kSize : 1, kInterleaved>>();
      });
    });
  });
}

int64_t blocks_for(const HeadsView& heads) { return ceil_div<int64_t>(count_rows(heads), kThreads / lanes_for(heads)); }

void rotate(const Params& params, float direction, cudaStream_t stream) {
  with_variant(params, {params.input, params.output}, [&]<typename V>() {
    launch("the rotation's kernel", rotary_kernel<V>, {blocks_for(params.input), kThreads}, stream, params,
           lanes_for(params.input), direction);
  });
}

}  // namespace

void forward(const Params& params, cudaStream_t stream) { rotate(params, 1, stream); }

int backward_blocks(const HeadsView& heads) {
  constexpr int64_t kBlocksPerSm = 6;  // gives whole waves, whether an SM holds one, two or three
  return static_cast<int>(std::min(blocks_for(heads), kBlocksPerSm * sm_count()));
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  if (params.weight == nullptr) {
    Params of_gradient = params;
    of_gradient.input = params.grad_output;
    return rotate(of_gradient, -1, stream);
  }
  with_variant(params, {params.input, params.output, params.grad_output}, [&]<typename V>() {
    launch("QK-norm's backward kernel", qk_norm_backward_kernel<V>, {backward_blocks(params.input), kThreads}, stream,
           params, lanes_for(params.input));
  });
}

}  // namespace heddle::cuda::rotary
