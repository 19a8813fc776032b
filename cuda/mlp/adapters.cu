// Each of a block's warps has a slab's columns, and walks down the block's rows with its weights and their gradients in
// registers. It loads the next slab before it works on this one.

#include <heddle/cuda/runtime/portable.h>
#include <heddle/cuda/float8/passes.cuh>
#include <heddle/cuda/mlp/functions.cuh>
#include <heddle/cuda/mlp/slab.cuh>
#include <heddle/cuda/runtime/launch.cuh>

#include <algorithm>

namespace heddle::cuda::mlp {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStripColumns = kWarps * kSlabColumns;
constexpr int kForwardBlocksPerSm = 2;
constexpr int kWaves = 3;  // More stretches would even out the last wave, but each has its own partial sums.
constexpr int kLeastStretchRows = 128;  // Fewer rows would not pay for gathering the weights.

/// What a step reads. The forward pass leaves the gradients out.
struct StepInputs {
  Slab gate;
  Slab up;
  Slab gradient;
  Operand of_gate;
  Operand of_up;
  Operand of_down;
};

/// A warp's columns of a block's rows. With a `step`, the matrices count as having only every `step`-th row.
class Walk {
 public:
  HEDDLE_DEVICE Walk(const AdapterParams& params, const AdapterPartition& partition, int step = 1)
      : strip(block_index() % partition.strips),
        stretch(block_index() / partition.strips),
        first_column((int64_t{strip} * kStripColumns) + (thread_index() / kWarpSize * kSlabColumns)),
        first_row(stretch * partition.stretch_rows),
        end_row(min(first_row + partition.stretch_rows, ceil_div<int64_t>(params.rows, step))),
        params_(params),
        step_(step) {}

  [[nodiscard]] HEDDLE_DEVICE SlabPlace place(int64_t row, int64_t offset = 0) const {
    const int64_t column = first_column + lane_column();
    return {row + lane_row(), column < params_.width ? end_row : 0, column + offset};
  }

  template <bool kIsBackward>
  [[nodiscard]] HEDDLE_DEVICE StepInputs load(int64_t row) const {
    const int64_t width = params_.width;
    const int rank = params_.gate.rank;
    const auto* const low_rank = static_cast<const uint16_t*>(params_.low_rank);
    StepInputs inputs{.gate = Slab::load(params_.input, 2 * width * step_, place(row)),
                      .up = Slab::load(params_.input, 2 * width * step_, place(row, width)),
                      .of_gate = load_thin(low_rank, 2 * rank * step_, rank, row + lane_row(), end_row),
                      .of_up = load_thin(low_rank + rank, 2 * rank * step_, rank, row + lane_row(), end_row)};
    if constexpr (kIsBackward) {
      inputs.gradient = Slab::load(params_.grad_output, width * step_, place(row));
      inputs.of_down =
          load_thin(params_.grad_low_rank, params_.down.rank * step_, params_.down.rank, row + lane_row(), end_row);
    }
    return inputs;
  }

  /// Adds up the warps' projections of the slabs from `row` in a fixed order, and stores them side by side.
  template <int kParts>
  HEDDLE_DEVICE void store_projections(const Accumulator (&parts)[kParts], int rank, int64_t row) const {
    static_assert(kThreads == kSlabRows * kMaxAdapterRank);
    // Steps alternate between two buffers, which saves a second barrier.
    __shared__ __align__(8) float buffers[2][kParts][kWarps][kThreads];
    auto& by_warp = buffers[row / kSlabRows % 2];
#pragma unroll
    for (int i = 0; i < 8 * kParts; i += 2) {
      const int entry = ((lane_row() + (8 * (i / 2 % 2))) * kMaxAdapterRank) + (8 * (i / 4 % 2)) + lane_pair();
      store_floats<float, 2>(by_warp[i / 8][thread_index() / kWarpSize], entry,
                             {parts[i / 8].values[i % 8], parts[i / 8].values[(i % 8) + 1]});
    }
    __syncthreads();
    const int64_t own_row = row + (thread_index() / kMaxAdapterRank);
    const int own_rank = thread_index() % kMaxAdapterRank;
    if (own_row >= end_row || own_rank >= rank) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      float sum = 0;
      for (const auto& of_warp : by_warp[part]) sum += of_warp[thread_index()];
      params_.projections[(((((strip * params_.rows) + own_row) * kParts) + part) * rank) + own_rank] = sum;
    }
  }

  int strip;
  int stretch;
  int64_t first_column;
  int64_t first_row;
  int64_t end_row;

 private:
  const AdapterParams& params_;
  int step_;
};

/// Calls `finish(row, slab, projection)` with the activation, and its product with the down projection's A.
template <typename T, typename Finish>
HEDDLE_DEVICE void walk_forward(const AdapterParams& params, const Walk& walk, Finish finish) {
  StepInputs next = walk.load<false>(walk.first_row);
  const SlabWeights<T> gate(params.gate, walk.first_column, params.width);
  const SlabWeights<T> up(params.up, walk.first_column, params.width);
  const SlabWeights<T> down(params.down, walk.first_column, params.width);
#pragma unroll 1
  for (int64_t row = walk.first_row; row < walk.end_row; row += kSlabRows) {
    const StepInputs in = next;
    next = walk.load<false>(row + kSlabRows);
    Slab output;
#pragma unroll
    for (int half = 0; half < kSlabHalves; ++half) {
      output.halves[half] = packed<T>(activated(params.function, true, gate.updated(in.gate, half, in.of_gate),
                                                up.updated(in.up, half, in.of_up), {})
                                          .output);
    }
    finish(row, output, down.projection(output));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm)
    adapters_forward_kernel(const __grid_constant__ AdapterParams params, const AdapterPartition partition) {
  const Walk walk(params, partition);
  walk_forward<T>(params, walk, [&](int64_t row, const Slab& output, const Accumulator& projection) {
    output.store(params.output, params.width, walk.place(row));
    walk.store_projections({projection}, params.down.rank, row);
  });
}

HEDDLE_DEVICE float8::Floats floats_of(const uint4& words) {
  return unpacked<__nv_bfloat16>({words.x, words.y, words.z, words.w});
}

/// A block has only a strip of each row, so it gives that strip a scale of its own.
__global__ void __launch_bounds__(kThreads, kForwardBlocksPerSm)
    adapters_forward_float8_kernel(const __grid_constant__ AdapterParams params, const AdapterPartition partition,
                                   const __grid_constant__ float8::RowParts parts) {
  // Steps alternate between two buffers, as in `store_projections`.
  __shared__ Vector<float, kWarps> maxima[2][kSlabRows];
  const Walk walk(params, partition);
  walk_forward<__nv_bfloat16>(params, walk, [&](int64_t row, const Slab& output, const Accumulator& projection) {
    auto& by_row = maxima[row / kSlabRows % 2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const float largest = max_over_lanes(float8::largest_magnitude(floats_of(output.vector(lower)), 0), 4);
      if (lane_pair() == 0) by_row[lane_row() + (8 * lower)].values[thread_index() / kWarpSize] = largest;
    }
    // The barrier in `store_projections` also makes each warp's maxima visible to the other warps.
    walk.store_projections({projection}, params.down.rank, row);
    const SlabPlace place = walk.place(row);
    output.for_each_vector(place, [&](int64_t own_row, const uint4& words) {
      const float scale = float8::scale_for(float8::largest_magnitude(by_row[own_row - row], 0), float8::Type::kE4m3);
      *reinterpret_cast<uint2*>(static_cast<uint8_t*>(parts.values) + (own_row * params.width) + place.column) =
          float8::round_vector<float8::Type::kE4m3>(floats_of(words), float8::inverse_of(scale));
      if (place.column % kStripColumns == 0) parts.part_scales[(own_row * partition.strips) + walk.strip] = scale;
    });
  });
}

template <typename T>
HEDDLE_DEVICE void store_weight_gradients(const AdapterParams& params, const Walk& walk, const SlabSums<T>& of_gate,
                                          const SlabSums<T>& of_up, const SlabSums<T>& of_down) {
  const int64_t column = walk.first_column + lane_column();
  if (column >= params.width) return;
  const int rank = params.gate.rank;
  const auto store_b = [&](const SlabSums<T>& sums, int part) {
    float* const target = params.grad_b + (((((2 * walk.stretch) + part) * params.width) + column) * 2 * rank);
    sums.for_each([&](int offset, int own_rank, float sum) {
      if (own_rank >= rank) return;
      target[(((2 * offset) + part) * rank) + own_rank] = sum;
      target[(((2 * offset) + 1 - part) * rank) + own_rank] = 0;
    });
  };
  store_b(of_gate, 0);
  store_b(of_up, 1);
  of_down.for_each([&](int offset, int own_rank, float sum) {
    if (own_rank >= params.down.rank) return;
    params.grad_a[(((walk.stretch * params.down.rank) + own_rank) * params.width) + column + offset] = sum;
  });
}

/// Calls `store(part, slab, place)` with the gate's part of the input's gradient (0), and with the up projection's (1).
/// With `kIsWhole` it also writes all the other results.
template <typename T, bool kIsWhole, typename Store>
HEDDLE_DEVICE void walk_backward(const AdapterParams& params, const Walk& walk, Store store) {
  StepInputs next = walk.load<true>(walk.first_row);
  const SlabWeights<T> gate(params.gate, walk.first_column, params.width);
  const SlabWeights<T> up(params.up, walk.first_column, params.width);
  const SlabWeights<T> down(params.down, walk.first_column, params.width);
  SlabSums<T> gate_sums;
  SlabSums<T> up_sums;
  SlabSums<T> down_sums;
#pragma unroll 1
  for (int64_t row = walk.first_row; row < walk.end_row; row += kSlabRows) {
    const StepInputs in = next;
    next = walk.load<true>(row + kSlabRows);
    Slab output;
    Slab grad_gate;
    Slab grad_up;
#pragma unroll
    for (int half = 0; half < kSlabHalves; ++half) {
      const auto result = activated(params.function, true, gate.updated(in.gate, half, in.of_gate),
                                    up.updated(in.up, half, in.of_up), down.updated(in.gradient, half, in.of_down));
      output.halves[half] = packed<T>(result.output);
      grad_gate.halves[half] = packed<T>(result.grad_x);
      grad_up.halves[half] = packed<T>(result.grad_up);
    }
    store(0, grad_gate, walk.place(row));
    store(1, grad_up, walk.place(row, params.width));
    if (!kIsWhole) continue;
    gate_sums.add(in.of_gate, grad_gate);
    up_sums.add(in.of_up, grad_up);
    down_sums.add(in.of_down, output);
    walk.store_projections({gate.projection(grad_gate), up.projection(grad_up)}, params.gate.rank, row);
  }
  if (kIsWhole) store_weight_gradients(params, walk, gate_sums, up_sums, down_sums);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    adapters_backward_kernel(const __grid_constant__ AdapterParams params, const AdapterPartition partition) {
  walk_backward<T, true>(params, Walk(params, partition), [&](int /*part*/, const Slab& slab, const SlabPlace& place) {
    slab.store(params.grad_input, 2 * params.width, place);
  });
}

/// Adds up the sums of the lanes that have the same columns, and stores them as the stretch's part of the rows' sum.
HEDDLE_DEVICE void store_row_sums(const float8::Copies& copies, const Walk& walk, int64_t offset, float8::Floats sums) {
  for (float& sum : sums.values) {
    for (int distance = 4; distance < kWarpSize; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  const SlabPlace place = walk.place(walk.first_row, offset);
  if (lane_row() == 0 && place.row < place.end_row) {
    store_floats<float>(copies.partial_sums, (walk.stretch * copies.width) + place.column, sums);
  }
}

template <float8::Pass kPass, bool kSumsRows>
__global__ void __launch_bounds__(kThreads)
    adapters_backward_float8_kernel(const __grid_constant__ AdapterParams params, const AdapterPartition partition,
                                    const __grid_constant__ float8::Copies copies) {
  if (!float8::begin_pass<kPass>(copies)) return;
  float8::PlainWriter<float8::Type::kE5m2, kPass> writer(copies);
  float8::Floats sums[2] = {};
  const auto store = [&](int part, const Slab& slab, const SlabPlace& place) {
    slab.for_each_vector(place, [&](int64_t row, const uint4& words) {
      const float8::Floats floats = floats_of(words);
      writer.write((row * copies.width) + place.column, floats);
      for (int i = 0; i < float8::kVector; ++i) sums[part].values[i] += floats.values[i];
    });
  };
  const Walk walk(params, partition, row_step(kPass));
  walk_backward<__nv_bfloat16, kPass == float8::Pass::kCast>(params, walk, store);
  writer.finish();
  if constexpr (kSumsRows) {
    store_row_sums(copies, walk, 0, sums[0]);
    store_row_sums(copies, walk, params.width, sums[1]);
  }
}

}  // namespace

AdapterPartition::AdapterPartition(int64_t rows, int64_t width, bool is_backward)
    : strips(static_cast<int>(ceil_div<int64_t>(width, kStripColumns))) {
  const int64_t wanted = std::max(kWaves * sm_count() * (is_backward ? 1 : kForwardBlocksPerSm) / strips, 1);
  stretch_rows = std::max<int64_t>(ceil_div(rows, wanted * kSlabRows) * kSlabRows, kLeastStretchRows);
  stretches = static_cast<int>(ceil_div(rows, stretch_rows));
}

void activate_with_adapters(const AdapterParams& params, const AdapterPartition& partition, cudaStream_t stream) {
  with_16_bit_type(params.type, [&]<typename T>() {
    launch("the MLP's activation kernel with adapters",
           params.grad_output != nullptr ? adapters_backward_kernel<T> : adapters_forward_kernel<T>,
           {int64_t{partition.strips} * partition.stretches, kThreads}, stream, params, partition);
  });
}

void adapters_forward_to_float8(const AdapterParams& params, const AdapterPartition& partition,
                                const Float8Activation& activation, float* strip_scales, cudaStream_t stream) {
  const float8::RowParts parts{activation.values, params.rows, params.width, kStripColumns, strip_scales};
  launch("the MLP's activation kernel with adapters in FP8", adapters_forward_float8_kernel,
         {int64_t{partition.strips} * partition.stretches, kThreads}, stream, params, partition, parts);
  float8::join_scales(parts, activation.row_scales, stream);
}

void adapters_backward_to_float8(const AdapterParams& params, const AdapterPartition& partition,
                                 const float8::Copies& gradient, cudaStream_t stream) {
  const AdapterPartition of_sample(ceil_div<int64_t>(params.rows, float8::kSampleStride), params.width,
                                   /*is_backward=*/true);
  float8::run_passes(gradient, stream, [&]<float8::Pass kPass>() {
    const AdapterPartition& own = kPass == float8::Pass::kSample ? of_sample : partition;
    const Grid grid{
        .blocks = int64_t{own.strips} * own.stretches, .threads = kThreads, .programmatic_dependent_launch = true};
    launch("the MLP's backward kernel with adapters in FP8",
           gradient.partial_sums != nullptr ? adapters_backward_float8_kernel<kPass, kPass == float8::Pass::kCast>
                                            : adapters_backward_float8_kernel<kPass, false>,
           grid, stream, params, own, gradient);
  });
}

}  // namespace heddle::cuda::mlp
