// A block takes a row and holds it in registers, so every array is read once. A thread has the same columns in each
// row, and in backward it sums the parameters' gradients for those as it goes.

#include <heddle/cuda/norm/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/float8/passes.cuh>
#include <heddle/cuda/norm/row.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>
#include <initializer_list>

namespace heddle::cuda::norm {
namespace {

template <typename V>
HEDDLE_DEVICE Held load_weight(const Problem& problem, int sample) {
  Held weight = RowPart<V>{problem, sample}.template load<typename V::Parameter>(problem.weight);
  for (float& value : weight.values) value += problem.weight_offset;
  return weight;
}

/// Applies a sample's gate to the update, or to its gradient.
template <typename V>
HEDDLE_DEVICE Held gated(Held held, const Problem& problem, int sample) {
  if (!V::kPerSample || problem.gate == nullptr) return held;
  const Held gate = RowPart<V>{problem, sample}.template load<float>(problem.gate);
  for (int i = 0; i < kHeld; ++i) held.values[i] *= gate.values[i];
  return held;
}

/// Writes all that forward gives for a row, and returns the thread's part of the output.
template <typename V>
HEDDLE_DEVICE Held normalize_row(const ForwardParams& params, int row) {
  using Input = typename V::Input;
  const RowPart<V> part{params, row};
  const int sample = V::kPerSample ? part.row / (params.rows / params.samples) : 0;
  Held x = part.template load<Input>(params.input);
  const Held update = gated<V>(part.dropped(part.template load<typename V::Rounded>(params.update)), params, sample);
  // Backward reads the sum as it is stored, so that is also what is normalized.
  for (int i = 0; i < kHeld; ++i) x.values[i] = static_cast<float>(static_cast<Input>(x.values[i] + update.values[i]));
  part.template store<Input>(params.sum, x);
  if (V::kPerSample && params.stats == nullptr) return x;

  const auto subtract = [&](float shift) {
    for (int i = 0; i < kHeld; ++i) x.values[i] = column_of(i) < params.width ? x.values[i] - shift : 0;
  };
  const auto mean = [&](bool of_squares) {
    float sum = 0;
    for (const float value : x.values) sum += of_squares ? value * value : value;
    return row_means<1>({sum}, params.width, of_squares).values[0];
  };
  RowStats stats{};
  if (params.subtracts_mean) {
    stats.origin = first_entry(x);
    subtract(stats.origin);
    stats.offset = mean(/*of_squares=*/false);
    subtract(stats.offset);
  }
  stats.inverse_deviation = rsqrtf(mean(/*of_squares=*/true) + params.epsilon);
  if (thread_index() == 0) params.stats[part.row] = stats;

  const Held weight = load_weight<V>(params, sample);
  const Held bias = RowPart<V>{params, sample}.template load<typename V::Parameter>(params.bias);
  for (int i = 0; i < kHeld; ++i)
    x.values[i] = (x.values[i] * stats.inverse_deviation * weight.values[i]) + bias.values[i];
  part.template store<Input>(params.output, x);
  part.template store<typename V::Rounded>(params.rounded_output, x);
  return x;
}

template <typename V>
__global__ void __launch_bounds__(kMaxThreads) norm_forward_kernel(const __grid_constant__ ForwardParams params) {
  normalize_row<V>(params, block_index());
}

HEDDLE_DEVICE void write_row(auto& writer, const Problem& problem, int64_t row, const Held& held) {
  for (int i = 0; i < kHeld; i += kVector) {
    if (column_of(i) < problem.width) writer.write((row * problem.width) + column_of(i), float8::four_of(held, i));
  }
}

template <typename V, float8::Pass kPass>
__global__ void __launch_bounds__(kMaxThreads)
    norm_float8_kernel(const __grid_constant__ ForwardParams params, const __grid_constant__ float8::Copies copies) {
  if (!float8::begin_pass<kPass>(copies)) return;
  float8::for_each_share<kPass>(params.rows, [&](int share) {
    const int row = share * row_step(kPass);
    const Held output = float8::as_bfloat16(normalize_row<V>(params, row));
    float8::PlainWriter<float8::Type::kE4m3, kPass> writer(copies);
    write_row(writer, params, row, output);
    writer.finish();
  });
}

/// The backward pass has ColumnSums for the weight, the bias and a sample's gate.
HEDDLE_HOST_DEVICE constexpr int count_column_sums(bool has_samples) { return has_samples ? 3 : 2; }

/// Takes every `kStep`-th row, and calls `use(row, gradient)` with the update's gradient. A block stays within one
/// sample, whose rows it shares with that sample's other blocks.
template <typename V, int kStep, typename Use>
HEDDLE_DEVICE void differentiate_rows(const BackwardParams& params, Use use) {
  using Input = typename V::Input;
  using Rounded = typename V::Rounded;
  const ColumnSums grad_weight(0);
  const ColumnSums grad_bias(1);
  const ColumnSums grad_gate(2, /*is_used=*/V::kPerSample);
  const int samples = V::kPerSample ? params.samples : 1;
  int sample = block_index() % samples;
  const int length = params.rows / samples;
  const int stride = static_cast<int>(gridDim.x) / samples * kStep;
  bool turn = false;
#pragma unroll 1
  for (int row = (ceil_div(sample * length, kStep) + (block_index() / samples)) * kStep; row < (sample + 1) * length;
       row += stride, turn = !turn) {
    // Otherwise the compiler holds the addresses of the sample's parameters through the loop, and spills.
    if constexpr (V::kPerSample) asm volatile("" : "+r"(sample));
    const RowPart<V> part{params, row};
    const RowStats stats = V::kPerSample && params.stats == nullptr ? RowStats{} : params.stats[row];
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

    const Held weight = load_weight<V>(params, sample);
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
    gradient = part.dropped(gradient);
    if (V::kPerSample && params.gate_sums != nullptr) {
      const Held update = part.template load<Rounded>(params.update);
      grad_gate.add([&](int i) { return gradient.values[i] * update.values[i]; });
    }
    gradient = gated<V>(gradient, params, sample);
    part.template store<Rounded>(params.grad_update, gradient);
    use(row, gradient);
  }
  const RowPart<V> own{params, block_index()};
  own.template store<float>(params.weight_sums, grad_weight.totals());
  own.template store<float>(params.bias_sums, grad_bias.totals());
  if (V::kPerSample) own.template store<float>(params.gate_sums, grad_gate.totals());
}

template <typename V>
__global__ void __launch_bounds__(kMaxThreads) norm_backward_kernel(const __grid_constant__ BackwardParams params) {
  differentiate_rows<V, 1>(params, [](int /*row*/, const Held& /*gradient*/) {});
}

template <typename V, float8::Pass kPass>
__global__ void __launch_bounds__(kMaxThreads)
    norm_backward_float8_kernel(const __grid_constant__ BackwardParams params,
                                const __grid_constant__ float8::Copies copies) {
  if (!float8::begin_pass<kPass>(copies)) return;
  float8::PlainWriter<float8::Type::kE5m2, kPass> writer(copies);
  const bool sums_rows = kPass == float8::Pass::kCast && copies.partial_sums != nullptr;
  const ColumnSums row_sum(count_column_sums(V::kPerSample), sums_rows);
  differentiate_rows<V, row_step(kPass)>(params, [&](int row, const Held& gradient) {
    const Held rounded = float8::as_bfloat16(gradient);
    write_row(writer, params, row, rounded);
    if (sums_rows) row_sum.add([&](int i) { return rounded.values[i]; });
  });
  writer.finish();
  if (sums_rows) RowPart<V>{params, block_index()}.template store<float>(copies.partial_sums, row_sum.totals());
}

bool allows_vectors(const Problem& problem, std::initializer_list<const void*> addresses) {
  return problem.width % kVector == 0 && std::ranges::all_of(addresses, [](const void* address) {
           return reinterpret_cast<uintptr_t>(address) % sizeof(Vector<float, kVector>) == 0;
         });
}

bool allows_vectors(const ForwardParams& params) {
  return allows_vectors(params, {params.input, params.update, params.gate, params.weight, params.bias, params.sum,
                                 params.output, params.rounded_output});
}

bool allows_vectors(const BackwardParams& params) {
  return allows_vectors(params, {params.input, params.update, params.gate, params.weight, params.grad_output,
                                 params.grad_rounded_output, params.grad_sum, params.grad_input, params.grad_update});
}

/// Calls `body<Variant>()` with the problem's other types.
template <typename Rounded, bool kAligned, typename Body>
void with_types(const Problem& problem, Body body) {
  const auto run = [&]<typename Input, typename Parameter, bool kPerSample = false>() {
    body.template operator()<Variant<Input, Rounded, Parameter, kAligned, kPerSample>>();
  };
  const bool is_wide = problem.type == ElementType::kFloat32;
  if (problem.samples > 0) {
    return is_wide ? run.template operator()<float, float, true>() : run.template operator()<Rounded, float, true>();
  }
  if (is_wide) return run.template operator()<float, float>();
  if (problem.parameter_type == ElementType::kFloat32) return run.template operator()<Rounded, float>();
  run.template operator()<Rounded, Rounded>();
}

template <typename Body>
void with_variant(const Problem& problem, bool is_aligned, Body body) {
  with_flag(is_aligned, [&]<bool kAligned>() {
    with_float_type(problem.rounded_type, [&]<typename Rounded>() { with_types<Rounded, kAligned>(problem, body); });
  });
}

int threads_for(const Problem& problem) { return ceil_div(problem.width, kHeld * kWarpSize) * kWarpSize; }

Grid backward_grid(const Problem& problem, bool sums_rows) {
  const int column_sums = count_column_sums(problem.samples > 0) + (sums_rows ? 1 : 0);
  return {backward_blocks(problem), threads_for(problem), column_sums * sizeof(Held) * threads_for(problem)};
}

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  const Grid grid{.blocks = params.rows, .threads = threads_for(params)};
  with_variant(params, allows_vectors(params), [&]<typename V>() {
    launch("the norm's forward kernel", norm_forward_kernel<V>, grid, stream, params);
  });
}

bool forward_to_float8(const ForwardParams& params, const float8::Copies& copies, cudaStream_t stream) {
  if (params.rounded_type != ElementType::kBFloat16 || !allows_vectors(params)) return false;
  with_types<__nv_bfloat16, true>(params, [&]<typename V>() {
    float8::run_passes(copies, stream, [&]<float8::Pass kPass>() {
      const Grid grid = float8::grid_of(kPass, ceil_div(params.rows, row_step(kPass)), threads_for(params));
      launch("the norm's forward kernel in FP8", norm_float8_kernel<V, kPass>, grid, stream, params, copies);
    });
  });
  return true;
}

// An SM's registers hold kMaxThreads of these threads.
int backward_blocks(const Problem& problem) {
  const int samples = std::max(problem.samples, 1);
  return samples * std::clamp(kMaxThreads / threads_for(problem) * sm_count() / samples, 1, problem.rows / samples);
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, allows_vectors(params), [&]<typename V>() {
    launch("the norm's backward kernel", norm_backward_kernel<V>, backward_grid(params, false), stream, params);
  });
}

bool suits_float8(const BackwardParams& params, bool sums_rows) {
  constexpr size_t kMostSharedBytes = 96 << 10;  // what Ada leaves for the ColumnSums
  return params.rounded_type == ElementType::kBFloat16 && allows_vectors(params) &&
         backward_grid(params, sums_rows).shared_bytes <= kMostSharedBytes;
}

void backward_to_float8(const BackwardParams& params, const float8::Copies& copies, cudaStream_t stream) {
  Grid grid = backward_grid(params, copies.partial_sums != nullptr);
  grid.programmatic_dependent_launch = true;
  BackwardParams without_results = params;
  without_results.grad_input = without_results.grad_update = nullptr;
  without_results.weight_sums = without_results.bias_sums = without_results.gate_sums = nullptr;
  with_types<__nv_bfloat16, true>(params, [&]<typename V>() {
    float8::run_passes(copies, stream, [&]<float8::Pass kPass>() {
      launch("the norm's backward kernel in FP8", norm_backward_float8_kernel<V, kPass>, grid, stream,
             kPass == float8::Pass::kCast ? params : without_results, copies);
    });
  });
}

}  // namespace heddle::cuda::norm
