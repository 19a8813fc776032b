// The rotation's backward pass as a Source of FP8 copies (see cuda/float8/cast.cuh). A thread has only one channel of
// each pair among its columns, unless they are interleaved, so it also loads the other, which the cache has.

#include <heddle/cuda/rotary/launch.h>
#include <heddle/cuda/float8/cast.cuh>

namespace heddle::cuda::rotary {
namespace {

using float8::Floats;
using float8::kVector;

struct RotatedBack {
  static constexpr float8::Type kType = float8::Type::kE5m2;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kParts = 1;
  static constexpr bool kHasByproduct = false;

  struct Loaded {
    float8::Halves own;
    int row;
    int column;
  };

  [[nodiscard]] HEDDLE_DEVICE Loaded load(int64_t row, int64_t column) const {
    return {float8::load_halves(params.grad_output, (row * width) + column), static_cast<int>(row),
            static_cast<int>(column)};
  }

  HEDDLE_DEVICE void prefetch(int64_t row, int64_t column) const {
    float8::prefetch_to_l2(static_cast<const __nv_bfloat16*>(params.grad_output) + (row * width) + column);
  }

  [[nodiscard]] HEDDLE_DEVICE float8::Computed<1> compute(const Loaded& loaded) const {
    const int pairs = params.cos.columns;
    const int channel = loaded.column % params.head_dim;
    Floats x = convert<float>(loaded.own);
    if (loaded.column >= params.rotated_width || channel >= 2 * pairs) return {{x}};
    const int64_t angles = params.cos.offset(loaded.row / params.cos.rows, 0, loaded.row % params.cos.rows);
    if (params.interleaved) {
      const auto cos = load_floats<float, kVector / 2>(params.cos.data, angles + (channel / 2));
      const auto sin = load_floats<float, kVector / 2>(params.sin.data, angles + (channel / 2));
      const Floats y = x;
      for (int i = 0; i < kVector; ++i) {
        x.values[i] = turned(y.values[i], y.values[i ^ 1], cos.values[i / 2], sin.values[i / 2], i % 2 == 0);
      }
    } else {
      const bool is_first = channel < pairs;
      const Floats cos = load_floats<float, kVector>(params.cos.data, angles + channel - (is_first ? 0 : pairs));
      const Floats sin = load_floats<float, kVector>(params.sin.data, angles + channel - (is_first ? 0 : pairs));
      const Floats y = convert<float>(
          float8::load_halves(params.grad_output, (loaded.row * width) + loaded.column + (is_first ? pairs : -pairs)));
      for (int i = 0; i < kVector; ++i) {
        x.values[i] = turned(x.values[i], y.values[i], cos.values[i], sin.values[i], is_first);
      }
    }
    return {{float8::as_bfloat16(x)}};
  }

  HEDDLE_DEVICE void finish(int64_t row, int64_t column, const float8::Computed<1>& computed) const {
    if (params.grad_input != nullptr)
      float8::store_halves(params.grad_input, (row * width) + column, computed.parts[0]);
  }

  /// Returns the first or the second channel of a pair that is turned back.
  static HEDDLE_DEVICE float turned(float own, float other, float cos, float sin, bool is_first) {
    return fmaf(own, cos, (is_first ? other : -other) * sin);
  }

  PackedGradient params;
  int64_t width;
};

}  // namespace

void backward_to_float8(const PackedGradient& params, const float8::Copies& copies, cudaStream_t stream) {
  float8::cast(RotatedBack{params, copies.width}, copies, {}, stream);
}

}  // namespace heddle::cuda::rotary
