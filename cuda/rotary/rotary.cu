// A few lanes hold a row in registers. Each has both channels of its pairs, so it exchanges only the norm's sums with
// the others, and may write over what it has read.

#include <heddle/cuda/rotary/launch.h>
#include <heddle/cuda/float8/passes.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <bit>
#include <initializer_list>

namespace heddle::cuda::rotary {
namespace {

constexpr int kThreads = 256;
constexpr int kHeld = kMaxHeadDim / kWarpSize;  // a lane's entries of a row

using Held = Vector<float, kHeld>;

template <typename Element, int kVectorSize, bool kIsInterleaved>
struct Variant {
  using T = Element;
  static constexpr int kSize = kVectorSize;
  static constexpr bool kInterleaved = kIsInterleaved;
};

/// Returns how many lanes share a row.
int lanes_for(const HeadsView& heads) {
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
    Vector<Element, kSize> vectors[kHeld / kSize] = {};
    for_each_vector([&](int first, int column) { vectors[first / kSize] = load_vector<Element, kSize>(row + column); });
    Held held;
    for (int i = 0; i < kHeld; ++i) held.values[i] = static_cast<float>(vectors[i / kSize].values[i % kSize]);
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

  [[nodiscard]] HEDDLE_DEVICE Held weighted(Held held) const {
    const Held weight = load(params_.weight);
    for (int i = 0; i < kHeld; ++i) held.values[i] *= weight.values[i] + params_.weight_offset;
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

template <typename V>
__global__ void __launch_bounds__(kThreads)
    rotary_kernel(const __grid_constant__ Params params, int lanes, float direction) {
  const RowPart<V> part(params, lanes, (int64_t{block_index()} * (kThreads / lanes)) + (thread_index() / lanes));
  Held x = part.load(params.input);
  if (params.weight != nullptr) {
    part.normalize(x);
    x = part.weighted(x);
  }
  part.store(params.output, part.rotated(x, direction));
}

/// A pass takes all the heads of its tokens.
template <typename V, float8::Pass kPass>
__global__ void __launch_bounds__(kThreads)
    rotary_float8_kernel(const __grid_constant__ Params params, int lanes, int rotated_heads,
                         const __grid_constant__ float8::Copies copies) {
  if (!float8::begin_pass<kPass>(copies)) return;
  const auto heads = static_cast<uint32_t>(params.input.heads);
  const int rows = kThreads / lanes;
  float8::for_each_share<kPass>(ceil_div<int64_t>(count_rows(params.input), rows), [&](int block) {
    const uint32_t own = (static_cast<uint32_t>(block) * rows) + (thread_index() / lanes);
    const int64_t number = (int64_t{own / heads} * row_step(kPass) * heads) + (own % heads);
    const RowPart<V> part(params, lanes, smaller(number, count_rows(params.input)));
    Held x = part.load(params.input);
    float8::PlainWriter<float8::Type::kE5m2, kPass> writer(copies);
    if (static_cast<int>(own % heads) < rotated_heads) x = part.rotated(x, -1);
    if (params.output.data != nullptr) part.store(params.output, x);
    part.store_with(x, [&](int column, const float8::Floats& vector) {
      writer.write((number * params.input.columns) + column, float8::as_bfloat16(vector));
    });
    writer.finish();
  });
}

/// A lane has the same columns in each row, and sums the weight's gradient for those as it goes.
template <typename V>
__global__ void __launch_bounds__(kThreads, V::kSize > 1 ? 3 : 1)
    qk_norm_backward_kernel(const __grid_constant__ BackwardParams params, int lanes) {
  const int rows = kThreads / lanes;
  const int own = thread_index() / lanes;
  Held grad_weight{};
  for (int64_t first = int64_t{block_index()} * rows; first < count_rows(params.input);
       first += int64_t{gridDim.x} * rows) {
    const RowPart<V> part(params, lanes, first + own);
    Held x = part.load(params.input);
    Held gradient = part.rotated(part.load(params.grad_output), -1);
    const float inverse_rms = part.normalize(x);
    for (int i = 0; i < kHeld; ++i) grad_weight.values[i] += gradient.values[i] * x.values[i];
    gradient = part.weighted(gradient);
    const float mean_product = part.mean_product(gradient, x);
    for (int i = 0; i < kHeld; ++i)
      gradient.values[i] = (gradient.values[i] - (x.values[i] * mean_product)) * inverse_rms;
    part.store(params.output, gradient);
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

void backward_to_float8(const Params& params, int rotated_heads, const float8::Copies& copies, cudaStream_t stream) {
  const int lanes = lanes_for(params.input);
  with_flag(params.interleaved, [&]<bool kInterleaved>() {
    float8::run_passes(copies, stream, [&]<float8::Pass kPass>() {
      const int64_t rows = ceil_div<int64_t>(copies.rows, row_step(kPass)) * params.input.heads;
      launch("the rotation's kernel in FP8",
             rotary_float8_kernel<Variant<__nv_bfloat16, float8::kVector, kInterleaved>, kPass>,
             float8::grid_of(kPass, ceil_div<int64_t>(rows, kThreads / lanes), kThreads), stream, params, lanes,
             rotated_heads, copies);
    });
  });
}

}  // namespace heddle::cuda::rotary
