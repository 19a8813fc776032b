// A thread takes one vector. Vectors are numbered with the heads inside the tokens, as they lie in a projection.

#include <heddle/cuda/gate/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::gate {
namespace {

constexpr int kThreads = 256;

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) output_gate_kernel(const __grid_constant__ Params params, int64_t vectors) {
  const int64_t number = (int64_t{block_index()} * kThreads) + thread_index();
  if (number >= vectors) return;
  const HeadsView& sizes = params.input;
  const int vectors_per_row = sizes.columns / kSize;
  const int64_t row = number / vectors_per_row;
  const int64_t token = row / sizes.heads;
  const auto index_in = [&](const HeadsView& view) {
    return view.offset(static_cast<int>(token / sizes.rows), static_cast<int>(row % sizes.heads),
                       static_cast<int>(token % sizes.rows)) +
           (number % vectors_per_row * kSize);
  };
  const auto load = [&](const HeadsView& view) { return load_floats<T, kSize>(view.data, index_in(view)); };

  const bool is_backward = params.grad_output.data != nullptr;
  const auto input = load(params.input);
  const auto gate = load(params.gate);
  auto gated = is_backward ? load(params.grad_output) : input;
  Vector<float, kSize> grad_gate;
  for (int i = 0; i < kSize; ++i) {
    const float sigmoid = __fdividef(1, 1 + fast_exp(-gate.values[i]));
    gated.values[i] *= sigmoid;
    grad_gate.values[i] = gated.values[i] * input.values[i] * (1 - sigmoid);
  }
  store_floats<T>(params.output.data, index_in(params.output), gated);
  if (is_backward) store_floats<T>(params.grad_gate.data, index_in(params.grad_gate), grad_gate);
}

}  // namespace

void apply(const Params& params, cudaStream_t stream) {
  const HeadsView& sizes = params.input;
  with_float_type(params.type, [&]<typename T>() {
    with_flag(params.is_aligned, [&]<bool kAligned>() {
      constexpr int kSize = kAligned ? kVectorBytes / sizeof(T) : 1;
      const int64_t vectors = int64_t{sizes.batch} * sizes.heads * sizes.rows * (sizes.columns / kSize);
      launch("the output gate's kernel", output_gate_kernel<T, kSize>, {ceil_div<int64_t>(vectors, kThreads), kThreads},
             stream, params, vectors);
    });
  });
}

}  // namespace heddle::cuda::gate
