// A launch takes a table of parameters as its argument, and each block finds its piece of one of them there.

#include <heddle/cuda/optimizer/launch.h>
#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::optimizer {
namespace {

constexpr int kThreads = 256;
constexpr int kVector = 4;
constexpr int kPiece = 4 * kThreads * kVector;  // a block's entries

struct Table {
  static constexpr int kCapacity = 64;  // A kernel's arguments have 4 KiB.

  Parameter parameters[kCapacity];
  int first_blocks[kCapacity];
  int count = 0;
  int blocks = 0;

  /// Calls `visit<kSize>(parameter, index)` for the thread's runs of kSize entries.
  template <typename Visit>
  HEDDLE_DEVICE void for_each_run(Visit visit) const {
    int number = 0;
    for (int stride = kCapacity / 2; stride > 0; stride /= 2) {
      if (number + stride < count && first_blocks[number + stride] <= block_index()) number += stride;
    }
    const Parameter& parameter = parameters[number];
    const int64_t start = int64_t{block_index() - first_blocks[number]} * kPiece;
    if (start + kPiece <= parameter.size && is_aligned(parameter)) {
#pragma unroll
      for (int first = 0; first < kPiece; first += kThreads * kVector) {
        visit.template operator()<kVector>(parameter, start + first + (thread_index() * kVector));
      }
      return;
    }
    for (int i = thread_index(); i < kPiece && start + i < parameter.size; i += kThreads) {
      visit.template operator()<1>(parameter, start + i);
    }
  }

  HEDDLE_DEVICE static bool is_aligned(const Parameter& parameter) {
    const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
    return (bits(parameter.gradient) | bits(parameter.values) | bits(parameter.exp_avg) | bits(parameter.exp_avg_sq)) %
               sizeof(Vector<float, kVector>) ==
           0;
  }
};

__global__ void __launch_bounds__(kThreads)
    sum_squares_kernel(const __grid_constant__ Table table, float unscale, float* partial_sums) {
  float sum = 0;
  table.for_each_run([&]<int kSize>(const Parameter& parameter, int64_t index) {
    for (const float value : load_floats<float, kSize>(parameter.gradient, index).values) {
      sum += (value * unscale) * (value * unscale);
    }
  });
  __shared__ float by_warp[kThreads / kWarpSize];
  sum = sum_over_lanes(sum, kWarpSize);
  if (lane_index() == 0) by_warp[thread_index() / kWarpSize] = sum;
  __syncthreads();
  if (thread_index() > 0) return;
  sum = 0;
  for (const float part : by_warp) sum += part;
  partial_sums[block_index()] = sum;
}

__global__ void __launch_bounds__(kThreads) adamw_kernel(const __grid_constant__ Table table, const Update update) {
  const float scale = update.unscale * (update.norm != nullptr ? fminf(update.max_norm / *update.norm, 1) : 1);
  table.for_each_run([&]<int kSize>(const Parameter& parameter, int64_t index) {
    const auto gradients = load_floats<float, kSize>(parameter.gradient, index);
    auto values = load_floats<float, kSize>(parameter.values, index);
    auto exp_avgs = load_floats<float, kSize>(parameter.exp_avg, index);
    auto exp_avg_sqs = load_floats<float, kSize>(parameter.exp_avg_sq, index);
    for (int i = 0; i < kSize; ++i) {
      const float gradient = gradients.values[i] * scale;
      float& exp_avg = exp_avgs.values[i];
      float& exp_avg_sq = exp_avg_sqs.values[i];
      exp_avg += update.one_minus_beta1 * (gradient - exp_avg);
      exp_avg_sq += update.one_minus_beta2 * ((gradient * gradient) - exp_avg_sq);
      const float direction = exp_avg / ((sqrtf(exp_avg_sq) / update.bias_correction2_sqrt) + update.epsilon);
      values.values[i] -= (update.decay * values.values[i]) + (update.step_size * direction);
    }
    store_floats<float>(parameter.values, index, values);
    store_floats<float>(parameter.exp_avg, index, exp_avgs);
    store_floats<float>(parameter.exp_avg_sq, index, exp_avg_sqs);
  });
}

template <typename Run>
void for_each_table(std::span<const Parameter> parameters, Run run) {
  Table table;
  for (const Parameter& parameter : parameters) {
    table.parameters[table.count] = parameter;
    table.first_blocks[table.count++] = table.blocks;
    table.blocks += static_cast<int>(count_blocks({&parameter, 1}));
    if (table.count < Table::kCapacity && &parameter != &parameters.back()) continue;
    if (table.blocks > 0) run(table);
    table.count = table.blocks = 0;
  }
}

}  // namespace

int64_t count_blocks(std::span<const Parameter> parameters) {
  int64_t blocks = 0;
  for (const Parameter& parameter : parameters) blocks += ceil_div<int64_t>(parameter.size, kPiece);
  return blocks;
}

void sum_squares(std::span<const Parameter> parameters, float unscale, float* partial_sums, cudaStream_t stream) {
  for_each_table(parameters, [&](const Table& table) {
    launch("the kernel of the gradients' norm", sum_squares_kernel, {table.blocks, kThreads}, stream, table, unscale,
           partial_sums);
    partial_sums += table.blocks;
  });
}

void update(std::span<const Parameter> parameters, const Update& settings, cudaStream_t stream) {
  for_each_table(parameters, [&](const Table& table) {
    launch("AdamW's kernel", adamw_kernel, {table.blocks, kThreads}, stream, table, settings);
  });
}

}  // namespace heddle::cuda::optimizer
