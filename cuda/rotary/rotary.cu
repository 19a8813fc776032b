// A few lanes take a row. Each holds both channels of its pairs, so it exchanges only the norm's sums with the others,
// and may write over what it has read.

#include <heddle/cuda/rotary/launch.h>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <bit>
#include <initializer_list>

namespace heddle::cuda::rotary {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 4;

template <typename Element, int kVectorSize, bool kIsInterleaved>
struct Variant {
  using T = Element;
  static constexpr int kSize = kVectorSize;
  static constexpr bool kInterleaved = kIsInterleaved;

  /// Returns how many lanes share a row.
  static int lanes(const HeadsView& heads) {
    return std::min(static_cast<int>(std::bit_ceil<unsigned>(ceil_div(heads.columns, 2 * kSize))), kWarpSize);
  }
};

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

/// A Chunk is the two vectors of a row that hold kSize pairs. Past the rotated channels they are neighbours, and the
/// second may lie past the row's end.
template <typename V>
class Chunk {
 public:
  static constexpr int kSize = V::kSize;
  using Values = Vector<float, 2 * kSize>;

  HEDDLE_DEVICE Chunk(const Params& params, int first_pair) : params_(params), first_pair_(first_pair) {
    const bool is_split = is_rotated() && !V::kInterleaved;
    columns_[0] = is_split ? first_pair : 2 * first_pair;
    columns_[1] = columns_[0] + (is_split ? params.cos.columns : kSize);
  }

  template <typename T>
  [[nodiscard]] HEDDLE_DEVICE Values load(const T* row) const {
    Values both{};
    for_each_vector([&](int half) {
      const auto vector = load_floats<T, kSize>(row, columns_[half]);
      for (int i = 0; i < kSize; ++i) both.values[(half * kSize) + i] = vector.values[i];
    });
    return both;
  }

  template <typename T>
  HEDDLE_DEVICE void store(T* row, const Values& both) const {
    for_each_vector([&](int half) {
      Vector<float, kSize> vector;
      for (int i = 0; i < kSize; ++i) vector.values[i] = both.values[(half * kSize) + i];
      store_floats<T>(row, columns_[half], vector);
    });
  }

  [[nodiscard]] HEDDLE_DEVICE Values weight() const {
    Values gains = load(params_.weight);
    for (float& gain : gains.values) gain += params_.weight_offset;
    return gains;
  }

  /// A `direction` of -1 turns back, which is the rotation's transpose.
  [[nodiscard]] HEDDLE_DEVICE Values rotated(Values both, Row row, float direction) const {
    if (!is_rotated()) return both;
    const auto cos = load_floats<float, kSize>(row.in<float>(params_.cos), first_pair_);
    const auto sin = load_floats<float, kSize>(row.in<float>(params_.sin), first_pair_);
    for (int i = 0; i < kSize; ++i) {
      float& x = both.values[V::kInterleaved ? 2 * i : i];
      float& y = both.values[V::kInterleaved ? (2 * i) + 1 : kSize + i];
      const float turned = (x * cos.values[i]) - (y * direction * sin.values[i]);
      y = (y * cos.values[i]) + (x * direction * sin.values[i]);
      x = turned;
    }
    return both;
  }

 private:
  [[nodiscard]] HEDDLE_DEVICE bool is_rotated() const { return first_pair_ < params_.cos.columns; }

  template <typename Visit>
  HEDDLE_DEVICE void for_each_vector(Visit visit) const {
    visit(0);
    if (columns_[1] < params_.input.columns) visit(1);
  }

  const Params& params_;
  int first_pair_;
  int columns_[2];
};

/// This is a lane's part of a row. Lanes past the last row have no chunks, but still join the shuffles.
template <typename V>
struct RowPart {
  const Params& params;
  int lanes;
  bool exists;
  Row row;

  HEDDLE_DEVICE RowPart(const Params& all, int lanes_per_row, int64_t number)
      : params(all),
        lanes(lanes_per_row),
        exists(number < int64_t{all.input.batch} * all.input.heads * all.input.rows),
        row(Row::numbered(all.input, static_cast<int>(number))) {}

  template <typename Visit>
  HEDDLE_DEVICE void for_each_chunk(Visit visit) const {
    const int first = (thread_index() & (lanes - 1)) * V::kSize;
    for (int pair = first; exists && 2 * pair < params.input.columns; pair += lanes * V::kSize) {
      visit(Chunk<V>(params, pair));
    }
  }

  [[nodiscard]] HEDDLE_DEVICE auto load(const Chunk<V>& chunk, const HeadsView& heads) const {
    return chunk.load(row.in<const typename V::T>(heads));
  }

  /// Returns the row's mean of what the lanes have summed.
  [[nodiscard]] HEDDLE_DEVICE float mean(float sum) const {
    return sum_over_lanes(sum, lanes) / static_cast<float>(params.input.columns);
  }

  [[nodiscard]] HEDDLE_DEVICE float inverse_rms() const {
    float squares = 0;
    for_each_chunk([&](const Chunk<V>& chunk) {
      for (const float x : load(chunk, params.input).values) squares += x * x;
    });
    return rsqrtf(mean(squares) + params.epsilon);
  }
};

template <typename V>
__global__ void __launch_bounds__(kThreads) rotary_forward_kernel(const __grid_constant__ Params params, int lanes) {
  const RowPart<V> part(params, lanes, (int64_t{block_index()} * (kThreads / lanes)) + (thread_index() / lanes));
  const float inverse_rms = params.weight != nullptr ? part.inverse_rms() : 1;
  part.for_each_chunk([&](const Chunk<V>& chunk) {
    auto x = part.load(chunk, params.input);
    if (params.weight != nullptr) {
      const auto weight = chunk.weight();
      for (int i = 0; i < 2 * V::kSize; ++i) x.values[i] *= inverse_rms * weight.values[i];
    }
    chunk.store(part.row.template in<typename V::T>(params.output), chunk.rotated(x, part.row, 1));
  });
}

/// Writes the input's gradient for a row, and adds the weight's to `sums`, which only this row's lanes use.
template <typename V>
HEDDLE_DEVICE void differentiate_row(const BackwardParams& params, const RowPart<V>& part, float* sums) {
  const auto turned_back = [&](const Chunk<V>& chunk) {
    return chunk.rotated(part.load(chunk, params.grad_output), part.row, -1);
  };
  auto* const result = part.row.template in<typename V::T>(params.output);
  if (params.weight == nullptr) {
    return part.for_each_chunk([&](const Chunk<V>& chunk) { chunk.store(result, turned_back(chunk)); });
  }
  const float inverse_rms = part.inverse_rms();
  float product = 0;
  part.for_each_chunk([&](const Chunk<V>& chunk) {
    const auto x = part.load(chunk, params.input);
    const auto gradient = turned_back(chunk);
    const auto weight = chunk.weight();
    for (int i = 0; i < 2 * V::kSize; ++i) product += gradient.values[i] * weight.values[i] * x.values[i];
  });
  const float mean_product = part.mean(product) * inverse_rms;
  part.for_each_chunk([&](const Chunk<V>& chunk) {
    const auto x = part.load(chunk, params.input);
    const auto weight = chunk.weight();
    auto gradient = turned_back(chunk);
    auto grad_weight = chunk.load(sums);
    for (int i = 0; i < 2 * V::kSize; ++i) {
      const float normalized = x.values[i] * inverse_rms;
      grad_weight.values[i] += gradient.values[i] * normalized;
      gradient.values[i] = ((gradient.values[i] * weight.values[i]) - (normalized * mean_product)) * inverse_rms;
    }
    chunk.store(sums, grad_weight);
    chunk.store(result, gradient);
  });
}

template <typename V>
__global__ void __launch_bounds__(kThreads)
    rotary_backward_kernel(const __grid_constant__ BackwardParams params, int lanes) {
  // It is [rows, D], for the rows that the block takes at once.
  extern __shared__ __align__(32) float weight_sums[];
  const int rows = kThreads / lanes;
  const int width = params.input.columns;
  const int own = thread_index() / lanes;
  for (int i = thread_index(); params.weight != nullptr && i < rows * width; i += kThreads) weight_sums[i] = 0;
  __syncthreads();  // The sums are zero.
  const int64_t all = int64_t{params.input.batch} * params.input.heads * params.input.rows;
  for (int64_t first = int64_t{block_index()} * rows; first < all; first += int64_t{gridDim.x} * rows) {
    differentiate_row(params, RowPart<V>(params, lanes, first + own), weight_sums + (own * width));
  }
  __syncthreads();  // The sums are complete.
  for (int column = thread_index(); params.partial_sums != nullptr && column < width; column += kThreads) {
    float sum = 0;
    for (int row = 0; row < rows; ++row) sum += weight_sums[(row * width) + column];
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

int64_t count_rows(const HeadsView& heads) { return int64_t{heads.batch} * heads.heads * heads.rows; }

}  // namespace

void forward(const Params& params, cudaStream_t stream) {
  with_variant(params, {params.input, params.output}, [&]<typename V>() {
    const int lanes = V::lanes(params.input);
    const Grid grid{ceil_div<int64_t>(count_rows(params.input), kThreads / lanes), kThreads};
    launch("the rotation's forward kernel", rotary_forward_kernel<V>, grid, stream, params, lanes);
  });
}

int backward_blocks(const HeadsView& heads) {
  return static_cast<int>(
      std::min(ceil_div<int64_t>(count_rows(heads), kThreads / kWarpSize), int64_t{kBlocksPerSm} * sm_count()));
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, {params.input, params.output, params.grad_output}, [&]<typename V>() {
    const int lanes = V::lanes(params.input);
    const size_t sums = params.weight != nullptr ? sizeof(float) * kThreads / lanes * params.input.columns : 0;
    launch("the rotation's backward kernel", rotary_backward_kernel<V>, {backward_blocks(params.input), kThreads, sums},
           stream, params, lanes);
  });
}

}  // namespace heddle::cuda::rotary
