#pragma once

// A few lanes hold a row in registers. Each has both channels of its pairs, so it exchanges only the norm's sums with
// the others, and may write over what it has read.

#include <heddle/cuda/rotary/launch.h>
#include <heddle/cuda/ptx/warp/packed.cuh>

#include <bit>

namespace heddle::cuda::rotary {

inline constexpr int kThreads = 256;
inline constexpr int kHeld = kMaxHeadDim / kWarpSize;  // a lane's entries of a row

using Held = Vector<float, kHeld>;

template <typename Element, int kVectorSize, bool kIsInterleaved>
struct Variant {
  using T = Element;
  static constexpr int kSize = kVectorSize;
  static constexpr bool kInterleaved = kIsInterleaved;
};

/// Returns how many lanes share a row.
inline int lanes_for(const HeadsView& heads) {
  return static_cast<int>(std::bit_ceil<unsigned>(ceil_div(heads.columns, kHeld)));
}

HEDDLE_HOST_DEVICE int64_t count_rows(const HeadsView& heads) {
  return int64_t{heads.batch} * heads.heads * heads.rows;
}

/// Rows are numbered with the heads inside the tokens, as they lie in a projection's output.
struct Row {
  int batch;
  int head;
  int token;

  HEDDLE_DEVICE static Row numbered(const HeadsView& heads, int number) {
    const int token = number / heads.heads;
    return {token / heads.rows, number % heads.heads, token % heads.rows};
  }

  template <typename T>
  [[nodiscard]] HEDDLE_DEVICE T* in(const HeadsView& heads) const {
    return heads.row<T>(batch, head, token);
  }
};

/// A lane's part of a row. It is made of chunks, each the two vectors that hold kSize pairs. Past the rotated channels
/// those two are neighbours. Lanes past the last row hold zeros, and still join the shuffles.
template <typename V>
class RowPart {
 public:
  HEDDLE_DEVICE RowPart(const Params& params, int lanes, int64_t number)
      : params_(params),
        lanes_(lanes),
        width_(number < count_rows(params.input) ? params.input.columns : 0),
        row_(Row::numbered(params.input, static_cast<int>(number))) {}

  [[nodiscard]] HEDDLE_DEVICE Held load(const HeadsView& heads) const { return load(row_.in<const T>(heads)); }
  HEDDLE_DEVICE void store(const HeadsView& heads, const Held& held) const { store(row_.in<T>(heads), held); }

  template <typename Element>
  [[nodiscard]] HEDDLE_DEVICE Held load(const Element* row) const {
    Held held;
    if constexpr (kSize > 1) {
      Packed<Element, kSize> vectors[kHeld / kSize] = {};
      for_each_vector(
          [&](int first, int column) { vectors[first / kSize] = Packed<Element, kSize>::load(row, column); });
      for (int i = 0; i < kHeld; ++i) held.values[i] = vectors[i / kSize].floats().values[i % kSize];
    } else {
      Vector<Element, 1> entries[kHeld] = {};
      for_each_vector([&](int i, int column) { entries[i] = load_vector<Element, 1>(row + column); });
      for (int i = 0; i < kHeld; ++i) held.values[i] = static_cast<float>(entries[i].values[0]);
    }
    return held;
  }

  template <typename Element>
  HEDDLE_DEVICE void store(Element* row, const Held& held) const {
    store_with(held, [&](int column, const auto& vector) { store_floats<Element>(row, column, vector); });
  }

  /// Calls `write(column, vector)` for each of the lane's vectors.
  template <typename Write>
  HEDDLE_DEVICE void store_with(const Held& held, Write write) const {
    for_each_vector([&](int first, int column) {
      Vector<float, kSize> vector;
      for (int i = 0; i < kSize; ++i) vector.values[i] = held.values[first + i];
      write(column, vector);
    });
  }

  [[nodiscard]] HEDDLE_DEVICE Held weighted(Held held, const float* weights) const {
    const Held weight = load(weights);
    for (int i = 0; i < kHeld; ++i)
      held.values[i] = __fmul_rn(held.values[i], weight.values[i] + params_.weight_offset);
    return held;
  }

  /// A `direction` of -1 turns back, which is the rotation's transpose.
  [[nodiscard]] HEDDLE_DEVICE Held rotated(Held held, float direction) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += 2 * kSize) {
      if (width_ == 0 || pair_of(first) >= params_.cos.columns) continue;
      const auto cos = load_floats<float, kSize>(row_.in<float>(params_.cos), pair_of(first));
      const auto sin = load_floats<float, kSize>(row_.in<float>(params_.sin), pair_of(first));
      for (int i = 0; i < kSize; ++i) {
        float& x = held.values[first + (V::kInterleaved ? 2 * i : i)];
        float& y = held.values[first + (V::kInterleaved ? (2 * i) + 1 : kSize + i)];
        const float turned = fmaf(x, cos.values[i], -y * direction * sin.values[i]);
        y = fmaf(y, cos.values[i], x * direction * sin.values[i]);
        x = turned;
      }
    }
    return held;
  }

  /// Returns the row's mean of the products of two arrays' entries.
  [[nodiscard]] HEDDLE_DEVICE float mean_product(const Held& left, const Held& right) const {
    float sum = 0;
    for (int i = 0; i < kHeld; ++i) sum += left.values[i] * right.values[i];
    return __fdividef(sum_over_lanes(sum, lanes_), static_cast<float>(params_.input.columns));
  }

  /// Divides the row by its root mean square, and returns the inverse of that.
  HEDDLE_DEVICE float normalize(Held& held) const {
    const float squares = mean_product(held, held);
    const float inverse_rms = width_ > 0 ? rsqrtf(squares + params_.epsilon) : 0;
    for (float& value : held.values) value *= inverse_rms;
    return inverse_rms;
  }

  /// Returns the gradient of the norm's input `x` for that of its output. Calls `add(i, term)` with the row's terms of
  /// the weight's gradient.
  template <typename Add>
  HEDDLE_DEVICE Held through_norm(Held gradient, Held x, const float* weights, Add add) const {
    const float inverse_rms = normalize(x);
    for (int i = 0; i < kHeld; ++i) add(i, gradient.values[i] * x.values[i]);
    gradient = weighted(gradient, weights);
    const float along_x = mean_product(gradient, x);
    for (int i = 0; i < kHeld; ++i) gradient.values[i] = fmaf(-x.values[i], along_x, gradient.values[i]) * inverse_rms;
    return gradient;
  }

 private:
  using T = typename V::T;
  static constexpr int kSize = V::kSize;

  /// Returns the first pair of the chunk that has a lane's `i`-th entry.
  [[nodiscard]] HEDDLE_DEVICE int pair_of(int i) const {
    return ((i / (2 * kSize) * lanes_) + (thread_index() & (lanes_ - 1))) * kSize;
  }

  /// Calls `visit(first_entry, column)` for the lane's vectors that lie in the row.
  template <typename Visit>
  HEDDLE_DEVICE void for_each_vector(Visit visit) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += kSize) {
      const int pair = pair_of(first);
      const int half = first / kSize % 2;
      const bool is_split = !V::kInterleaved && pair < params_.cos.columns;
      const int column = is_split ? pair + (half * params_.cos.columns) : (2 * pair) + (half * kSize);
      if (column < width_) visit(first, column);
    }
  }

  const Params& params_;
  int lanes_;
  int width_;
  Row row_;
};

}  // namespace heddle::cuda::rotary
