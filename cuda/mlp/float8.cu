// The activation's kernels that write FP8.

#include <heddle/cuda/mlp/launch.h>
#include <heddle/cuda/float8/cast.cuh>
#include <heddle/cuda/float8/rows.cuh>
#include <heddle/cuda/mlp/functions.cuh>

namespace heddle::cuda::mlp {
namespace {

using float8::as_bfloat16;
using float8::Floats;
using float8::kVector;
using Stored = Packed<__nv_bfloat16, kVector>;

// The compiler would split a plain store of these words in four.
HEDDLE_DEVICE void store_rounded(void* array, int64_t index, const Floats& floats) {
  const auto pair = [&](int i) { return pack_pair<__nv_bfloat16>(floats.values[i], floats.values[i + 1]); };
  __stwb(reinterpret_cast<uint4*>(static_cast<__nv_bfloat16*>(array) + index), {pair(0), pair(2), pair(4), pair(6)});
}

/// The Source of the activation.
template <bool kIsGated>
struct Output {
  struct Loaded {
    Stored x;
    Stored up;
  };

  [[nodiscard]] HEDDLE_DEVICE Loaded load(int64_t row, int64_t column) const {
    const int64_t gate = (row * (kIsGated ? 2 : 1) * params.width) + column;
    return {Stored::load(params.input, gate), kIsGated ? Stored::load(params.input, gate + params.width) : Stored{}};
  }

  [[nodiscard]] HEDDLE_DEVICE float8::Computed<1> compute(const Loaded& loaded) const {
    return {{as_bfloat16(activated(params.function, kIsGated, loaded.x.floats(), loaded.up.floats(), {}).output)}};
  }

  HEDDLE_DEVICE void finish(int64_t row, int64_t column, const float8::Computed<1>& computed) const {
    if (params.output != nullptr) store_rounded(params.output, (row * params.width) + column, computed.parts[0]);
  }

  Params params;
};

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
    return {Stored::load(params.input, gate), kIsGated ? Stored::load(params.input, gate + params.width) : Stored{},
            Stored::load(params.grad_output, (row * params.width) + column)};
  }

  HEDDLE_DEVICE void prefetch(int64_t row, int64_t column) const {
    const auto* const input = static_cast<const __nv_bfloat16*>(params.input) + (row * kParts * params.width) + column;
    float8::prefetch_to_l2(input);
    if (kIsGated) float8::prefetch_to_l2(input + params.width);
    float8::prefetch_to_l2(static_cast<const __nv_bfloat16*>(params.grad_output) + (row * params.width) + column);
  }

  [[nodiscard]] HEDDLE_DEVICE Computed compute(const Loaded& loaded) const {
    const auto [output, grad_x, grad_up] =
        activated(params.function, kIsGated, loaded.x.floats(), loaded.up.floats(), loaded.gradient.floats());
    Computed computed{{as_bfloat16(grad_x)}, as_bfloat16(output)};
    if constexpr (kIsGated) computed.parts[1] = as_bfloat16(grad_up);
    return computed;
  }

  HEDDLE_DEVICE void finish(int64_t row, int64_t column, const Computed& computed) const {
    if (params.output != nullptr) store_rounded(params.output, (row * params.width) + column, computed.byproduct);
    if (params.grad_input == nullptr) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      store_rounded(params.grad_input, (((row * kParts) + part) * params.width) + column, computed.parts[part]);
    }
  }

  Params params;
};

}  // namespace

void activate_to_float8(const Params& params, const Float8Activation& activation, cudaStream_t stream) {
  with_flag(params.is_gated, [&]<bool kIsGated>() {
    float8::cast_rows(Output<kIsGated>{params}, params.rows, params.width, activation.values, activation.row_scales,
                      stream);
  });
}

void activate_backward_to_float8(const Params& params, const Float8Activation& activation,
                                 const float8::Copies& gradient, cudaStream_t stream) {
  with_flag(params.is_gated, [&]<bool kIsGated>() {
    float8::cast(InputGradient<kIsGated>{params}, gradient, {activation.values, activation.row_scales}, stream);
  });
}

}  // namespace heddle::cuda::mlp
