// A thread takes one vector. Vectors are numbered with the heads inside the tokens, as they lie in a projection.

#include <heddle/cuda/gate/launch.h>
#include <heddle/cuda/float8/cast.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::gate {
namespace {

constexpr int kThreads = 256;

HEDDLE_DEVICE float sigmoid_of(float gate) { return __fdividef(1, 1 + fast_exp(-gate)); }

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
    const float sigmoid = sigmoid_of(gate.values[i]);
    gated.values[i] *= sigmoid;
    grad_gate.values[i] = gated.values[i] * input.values[i] * (1 - sigmoid);
  }
  store_floats<T>(params.output.data, index_in(params.output), gated);
  if (is_backward) store_floats<T>(params.grad_gate.data, index_in(params.grad_gate), grad_gate);
}

/// The Source (see float8/cast.cuh) of the gated heads.
struct GatedHeads {
  static constexpr float8::Type kType = float8::Type::kE4m3;
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kParts = 1;
  static constexpr bool kHasByproduct = false;
  using Stored = Packed<__nv_bfloat16, float8::kVector>;

  struct Loaded {
    Stored input;
    Stored gate;
  };

  static HEDDLE_DEVICE const __nv_bfloat16* at(const HeadsView& view, int64_t row, int64_t column) {
    const auto channel = static_cast<int>(column);
    return view.row<__nv_bfloat16>(0, channel / view.columns, static_cast<int>(row)) + (channel % view.columns);
  }

  [[nodiscard]] HEDDLE_DEVICE Loaded load(int64_t row, int64_t column) const {
    return {Stored::load(at(params.input, row, column), 0), Stored::load(at(params.gate, row, column), 0)};
  }

  HEDDLE_DEVICE void prefetch(int64_t row, int64_t column) const {
    float8::prefetch_to_l2(at(params.input, row, column));
    float8::prefetch_to_l2(at(params.gate, row, column));
  }

  [[nodiscard]] HEDDLE_DEVICE float8::Computed<1> compute(const Loaded& loaded) const {
    float8::Floats gated = loaded.input.floats();
    for (int i = 0; i < float8::kVector; ++i) gated.values[i] *= sigmoid_of(loaded.gate.floats().values[i]);
    return {{float8::as_bfloat16(gated)}};
  }

  HEDDLE_DEVICE void finish(int64_t row, int64_t column, const float8::Computed<1>& computed) const {
    const int64_t width = int64_t{params.input.heads} * params.input.columns;
    if (params.output.data != nullptr) Stored::store(params.output.data, (row * width) + column, computed.parts[0]);
  }

  Params params;
};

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

void apply_to_float8(const Params& params, const float8::Copies& copies, cudaStream_t stream) {
  float8::cast(GatedHeads{params}, copies, {}, stream);
}

}  // namespace heddle::cuda::gate
