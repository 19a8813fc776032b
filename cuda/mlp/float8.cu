// The activation's kernels that write FP8. Each rounds to bfloat16 first, so the result is that of quantizing what the
// other kernels would have stored.

#include <heddle/cuda/mlp/launch.h>
#include <heddle/cuda/float8/cast.cuh>
#include <heddle/cuda/mlp/functions.cuh>

namespace heddle::cuda::mlp {
namespace {

using float8::Floats;
using float8::kVector;
using Stored = Vector<__nv_bfloat16, kVector>;

constexpr int kRowThreads = 128;
constexpr int kVectorsInFlight = 3;

HEDDLE_DEVICE Stored load_stored(const void* array, int64_t index) {
  return load_vector<__nv_bfloat16, kVector>(static_cast<const __nv_bfloat16*>(array) + index);
}

HEDDLE_DEVICE Floats as_stored(Floats floats) {
#pragma unroll
  for (int i = 0; i < kVector; i += 2) {
    const float2 pair = unpack_pair<__nv_bfloat16>(pack_pair<__nv_bfloat16>(floats.values[i], floats.values[i + 1]));
    floats.values[i] = pair.x;
    floats.values[i + 1] = pair.y;
  }
  return floats;
}

/// A block takes a row, and holds its activation in shared memory until the largest magnitude is known.
template <bool kIsGated>
__global__ void __launch_bounds__(kRowThreads)
    float8_forward_kernel(const __grid_constant__ Params params, const Float8Activation activation) {
  extern __shared__ __align__(16) uint8_t held_row[];
  constexpr int kStride = kRowThreads * kVector;
  const auto width = static_cast<int>(params.width);
  const int64_t start = block_index() * params.width;
  float largest = 0;
  for (int first = thread_index() * kVector; first < width; first += kVectorsInFlight * kStride) {
    Stored x[kVectorsInFlight] = {};
    Stored up[kVectorsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int column = first + (i * kStride);
      if (column < width) x[i] = load_stored(params.input, ((kIsGated ? 2 : 1) * start) + column);
      if (kIsGated && column < width) up[i] = load_stored(params.input, (2 * start) + width + column);
    }
#pragma unroll
    for (int i = 0; i < kVectorsInFlight; ++i) {
      const int column = first + (i * kStride);
      if (column >= width) continue;
      const Floats output = as_stored(
          activated<kVector>(params.function, kIsGated, convert<float>(x[i]), convert<float>(up[i]), {}).output);
      largest = float8::largest_magnitude(output, largest);
      store_floats<__nv_bfloat16>(held_row, column, output);
      if (params.output != nullptr) store_floats<__nv_bfloat16>(params.output, start + column, output);
    }
  }
  const float scale = float8::scale_for(float8::largest_in_block<kRowThreads>(largest), float8::Type::kE4m3);
  if (thread_index() == 0) activation.row_scales[block_index()] = scale;
  for (int column = thread_index() * kVector; column < width; column += kStride) {
    *reinterpret_cast<uint2*>(static_cast<uint8_t*>(activation.values) + start + column) =
        float8::round_vector<float8::Type::kE4m3>(convert<float>(load_stored(held_row, column)),
                                                  float8::inverse_of(scale));
  }
}

/// The Source of the input's gradient, with the activation as its byproduct.
template <bool kIsGated>
struct InputGradient {
  static constexpr float8::Type kType = float8::Type::kE5m2;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kParts = kIsGated ? 2 : 1;
  static constexpr bool kHasByproduct = true;
  using Computed = float8::Computed<kParts>;

  struct Loaded {
    Stored x;
    Stored up;
    Stored gradient;
  };

  [[nodiscard]] HEDDLE_DEVICE Loaded load(int64_t row, int64_t column) const {
    const int64_t gate = (row * kParts * params.width) + column;
    return {load_stored(params.input, gate), kIsGated ? load_stored(params.input, gate + params.width) : Stored{},
            load_stored(params.grad_output, (row * params.width) + column)};
  }

  [[nodiscard]] HEDDLE_DEVICE Computed compute(const Loaded& loaded) const {
    const auto [output, grad_x, grad_up] = activated(params.function, kIsGated, convert<float>(loaded.x),
                                                     convert<float>(loaded.up), convert<float>(loaded.gradient));
    Computed computed{{as_stored(grad_x)}, as_stored(output)};
    if constexpr (kIsGated) computed.parts[1] = as_stored(grad_up);
    return computed;
  }

  HEDDLE_DEVICE void finish(int64_t row, int64_t column, const Computed& computed) const {
    if (params.output != nullptr)
      store_floats<__nv_bfloat16>(params.output, (row * params.width) + column, computed.byproduct);
    if (params.grad_input == nullptr) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      store_floats<__nv_bfloat16>(params.grad_input, (((row * kParts) + part) * params.width) + column,
                                  computed.parts[part]);
    }
  }

  Params params;
};

}  // namespace

void activate_to_float8(const Params& params, const Float8Activation& activation, cudaStream_t stream) {
  const Grid grid{params.rows, kRowThreads, params.width * sizeof(__nv_bfloat16)};
  with_flag(params.is_gated, [&]<bool kIsGated>() {
    launch("the MLP's FP8 activation kernel", float8_forward_kernel<kIsGated>, grid, stream, params, activation);
  });
}

void activate_backward_to_float8(const Params& params, const Float8Activation& activation,
                                 const float8::Copies& gradient, cudaStream_t stream) {
  with_flag(params.is_gated, [&]<bool kIsGated>() {
    float8::cast(InputGradient<kIsGated>{params}, gradient, {activation.values, activation.row_scales}, stream);
  });
}

}  // namespace heddle::cuda::mlp
