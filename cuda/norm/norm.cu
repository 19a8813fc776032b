// A block takes a row and holds it in registers, so every array is read once. A thread has the same columns in each
// row, and in backward it sums the parameters' gradients for those as it goes.

#include <heddle/cuda/norm/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <initializer_list>

namespace heddle::cuda::norm {
namespace {

constexpr int kVector = 4;
constexpr int kHeld = 2 * kVector;  // a thread's entries of a row
constexpr int kMaxThreads = kMaxWidth / kHeld;

using Held = Vector<float, kHeld>;

template <typename InputType, typename RoundedType, typename ParameterType, bool kIsAligned>
struct Variant {
  using Input = InputType;
  using Rounded = RoundedType;
  using Parameter = ParameterType;
  static constexpr int kSize = kIsAligned ? kVector : 1;  ///< the entries that move in one load or store
};

/// Returns the column of a thread's `i`-th entry. Neighbouring threads have neighbouring vectors.
HEDDLE_DEVICE int column_of(int i) {
  return (((i / kVector * static_cast<int>(blockDim.x)) + thread_index()) * kVector) + (i % kVector);
}

/// This is a thread's share of one row, in any of the arrays. Columns past the end read as 0, as does an absent array.
template <typename V>
struct RowPart {
  const Problem& problem;
  int row;

  template <typename T>
  [[nodiscard]] HEDDLE_DEVICE Held load(const void* array) const {
    Vector<T, V::kSize> vectors[kHeld / V::kSize] = {};
    for_each_vector<T>(array,
                       [&](int i, const T* source) { vectors[i / V::kSize] = load_vector<T, V::kSize>(source); });
    Held held;
    for (int i = 0; i < kHeld; ++i) held.values[i] = static_cast<float>(vectors[i / V::kSize].values[i % V::kSize]);
    return held;
  }

  template <typename T>
  HEDDLE_DEVICE void store(void* array, const Held& held) const {
    for_each_vector<T>(array, [&](int first, const T* target) {
      Vector<float, V::kSize> vector;
      for (int i = 0; i < V::kSize; ++i) vector.values[i] = held.values[first + i];
      store_floats<T>(const_cast<T*>(target), 0, vector);
    });
  }

  /// Applies dropout to the update, or to its gradient.
  [[nodiscard]] HEDDLE_DEVICE Held dropped(Held held) const {
    if (problem.seed == nullptr) return held;
    const dropout::Stream bits(*problem.seed, 0);
#pragma unroll
    for (int i = 0; i < kHeld; i += 2) {
      const uint32_t draws = dropout::pair_of_draws(bits, row, column_of(i));
      for (int odd = 0; odd < 2; ++odd) {
        const bool stays = problem.threshold.keeps(static_cast<uint16_t>(draws >> (16 * odd)));
        held.values[i + odd] = stays ? __fmul_rn(held.values[i + odd], problem.keep_scale) : 0;
      }
    }
    return held;
  }

 private:
  template <typename T, typename Visit>
  HEDDLE_DEVICE void for_each_vector(const void* array, Visit visit) const {
#pragma unroll
    for (int first = 0; first < kHeld; first += kVector) {
      const T* const start = static_cast<const T*>(array) + (int64_t{row} * problem.width) + column_of(first);
      const int remaining = array != nullptr ? problem.width - column_of(first) : 0;
      for (int i = 0; i < kVector; i += V::kSize) {
        if (i < remaining) visit(first + i, start + i);
      }
    }
  }
};

template <typename V>
HEDDLE_DEVICE Held load_weight(const Problem& problem) {
  Held weight = RowPart<V>{problem, 0}.template load<typename V::Parameter>(problem.weight);
  for (float& value : weight.values) value += problem.weight_offset;
  return weight;
}

/// Gives each thread the row's means of what the threads have summed. Calls that follow each other must alternate their
/// `turn`, which saves a second barrier.
template <int kCount>
HEDDLE_DEVICE Vector<float, kCount> row_means(Vector<float, kCount> sums, int width, bool turn) {
  __shared__ Vector<float, kCount> by_warp[2][kMaxThreads / kWarpSize];
  for (float& sum : sums.values) sum = sum_over_lanes(sum, kWarpSize);
  if (lane_index() == 0) by_warp[turn][thread_index() / kWarpSize] = sums;
  __syncthreads();
  sums = lane_index() * kWarpSize < static_cast<int>(blockDim.x) ? by_warp[turn][lane_index()] : decltype(sums){};
  for (float& sum : sums.values) sum = __fdividef(sum_over_lanes(sum, kWarpSize), static_cast<float>(width));
  return sums;
}

template <typename V>
__global__ void __launch_bounds__(kMaxThreads) norm_forward_kernel(const __grid_constant__ ForwardParams params) {
  using Input = typename V::Input;
  const RowPart<V> part{params, block_index()};
  RowStats stats{};
  if (params.subtracts_mean)
    stats.origin = load_floats<Input, 1>(params.input, int64_t{part.row} * params.width).values[0];
  Held x = part.template load<Input>(params.input);
  const Held update = part.dropped(part.template load<typename V::Rounded>(params.update));
  // Backward reads the sum as it is stored, so that is also what is normalized.
  for (int i = 0; i < kHeld; ++i) x.values[i] = static_cast<float>(static_cast<Input>(x.values[i] + update.values[i]));
  part.template store<Input>(params.sum, x);

  const auto subtract = [&](float shift) {
    for (int i = 0; i < kHeld; ++i) x.values[i] = column_of(i) < params.width ? x.values[i] - shift : 0;
  };
  const auto mean = [&](bool of_squares) {
    float sum = 0;
    for (const float value : x.values) sum += of_squares ? value * value : value;
    return row_means<1>({sum}, params.width, of_squares).values[0];
  };
  if (params.subtracts_mean) {
    subtract(stats.origin);
    stats.offset = mean(/*of_squares=*/false);
    subtract(stats.offset);
  }
  stats.inverse_deviation = rsqrtf(mean(/*of_squares=*/true) + params.epsilon);
  if (thread_index() == 0) params.stats[part.row] = stats;

  const Held weight = load_weight<V>(params);
  const Held bias = RowPart<V>{params, 0}.template load<typename V::Parameter>(params.bias);
  for (int i = 0; i < kHeld; ++i)
    x.values[i] = (x.values[i] * stats.inverse_deviation * weight.values[i]) + bias.values[i];
  part.template store<Input>(params.output, x);
  part.template store<typename V::Rounded>(params.rounded_output, x);
}

/// This is a thread's running sums of one parameter's gradient. They lie in shared memory, since the registers are
/// full.
class ColumnSums {
 public:
  static constexpr int kCount = 2;  // the weight's and the bias's

  HEDDLE_DEVICE explicit ColumnSums(int number) {
    extern __shared__ __align__(16) float all_sums[];
    own_ = all_sums + (number * kHeld * blockDim.x);
    for (int i = 0; i < kHeld; i += kVector) store_floats<float, kVector>(own_, column_of(i), {});
  }

  /// Adds `term(i)` to the sum of each entry i, and returns the sums.
  template <typename Term>
  HEDDLE_DEVICE Held add(Term term) const {
    Held held;
#pragma unroll
    for (int first = 0; first < kHeld; first += kVector) {
      auto sums = load_floats<float, kVector>(own_, column_of(first));
      for (int i = 0; i < kVector; ++i) held.values[first + i] = sums.values[i] += term(first + i);
      store_floats<float>(own_, column_of(first), sums);
    }
    return held;
  }

  [[nodiscard]] HEDDLE_DEVICE Held totals() const {
    return add([](int) { return 0.F; });
  }

 private:
  float* own_;
};

template <typename V>
__global__ void __launch_bounds__(kMaxThreads) norm_backward_kernel(const __grid_constant__ BackwardParams params) {
  using Input = typename V::Input;
  using Rounded = typename V::Rounded;
  const ColumnSums grad_weight(0);
  const ColumnSums grad_bias(1);
  bool turn = false;
#pragma unroll 1
  for (int row = block_index(); row < params.rows; row += static_cast<int>(gridDim.x), turn = !turn) {
    const RowPart<V> part{params, row};
    const RowStats stats = params.stats[row];
    Held x = part.template load<Input>(params.input);
    Held gradient = part.template load<Input>(params.grad_output);
    const Held of_copy = part.template load<Rounded>(params.grad_rounded_output);
    const Held of_sum = part.template load<Input>(params.grad_sum);
    for (int i = 0; i < kHeld; ++i) {
      const float normalized = ((x.values[i] - stats.origin) - stats.offset) * stats.inverse_deviation;
      x.values[i] = column_of(i) < params.width ? normalized : 0;
      gradient.values[i] += of_copy.values[i];
    }
    if (params.weight_sums != nullptr) grad_weight.add([&](int i) { return gradient.values[i] * x.values[i]; });
    if (params.bias_sums != nullptr) grad_bias.add([&](int i) { return gradient.values[i]; });

    const Held weight = load_weight<V>(params);
    Vector<float, 2> sums{};
    for (int i = 0; i < kHeld; ++i) {
      gradient.values[i] *= weight.values[i];
      sums.values[0] += gradient.values[i];
      sums.values[1] += gradient.values[i] * x.values[i];
    }
    const auto [mean_gradient, mean_product] = row_means(sums, params.width, turn).values;
    for (int i = 0; i < kHeld; ++i) {
      const float centered = gradient.values[i] - (params.subtracts_mean ? mean_gradient : 0);
      gradient.values[i] =
          __fmul_rn(centered - (x.values[i] * mean_product), stats.inverse_deviation) + of_sum.values[i];
    }
    part.template store<Input>(params.grad_input, gradient);
    part.template store<Rounded>(params.grad_update, part.dropped(gradient));
  }
  const RowPart<V> own{params, block_index()};
  own.template store<float>(params.weight_sums, grad_weight.totals());
  own.template store<float>(params.bias_sums, grad_bias.totals());
}

/// Calls `body<Variant>()`, with vectors if the width and all the addresses allow them.
template <typename Body>
void with_variant(const Problem& problem, std::initializer_list<const void*> addresses, Body body) {
  const bool aligned = problem.width % kVector == 0 && std::ranges::all_of(addresses, [](const void* address) {
                         return reinterpret_cast<uintptr_t>(address) % sizeof(Vector<float, kVector>) == 0;
                       });
  with_flag(aligned, [&]<bool kAligned>() {
    with_float_type(problem.rounded_type, [&]<typename Rounded>() {
      const auto run = [&]<typename Input, typename Parameter>() {
        body.template operator()<Variant<Input, Rounded, Parameter, kAligned>>();
      };
      if (problem.type == ElementType::kFloat32) return run.template operator()<float, float>();
      if (problem.parameter_type == ElementType::kFloat32) return run.template operator()<Rounded, float>();
      run.template operator()<Rounded, Rounded>();
    });
  });
}

int threads_for(const Problem& problem) { return ceil_div(problem.width, kHeld * kWarpSize) * kWarpSize; }

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  const Grid grid{.blocks = params.rows, .threads = threads_for(params)};
  with_variant(
      params,
      {params.input, params.update, params.weight, params.bias, params.sum, params.output, params.rounded_output},
      [&]<typename V>() { launch("the norm's forward kernel", norm_forward_kernel<V>, grid, stream, params); });
}

// An SM's registers hold kMaxThreads of these threads.
int backward_blocks(const Problem& problem) {
  return std::min(problem.rows, kMaxThreads / threads_for(problem) * sm_count());
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  const Grid grid{backward_blocks(params), threads_for(params),
                  ColumnSums::kCount * sizeof(Held) * threads_for(params)};
  with_variant(
      params,
      {params.input, params.weight, params.grad_output, params.grad_rounded_output, params.grad_sum, params.grad_input,
       params.grad_update},
      [&]<typename V>() { launch("the norm's backward kernel", norm_backward_kernel<V>, grid, stream, params); });
}

}  // namespace heddle::cuda::norm
