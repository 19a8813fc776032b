// The backward pass that writes a projection's whole gradient in FP8. With QK-norm, arithmetic bounds the kernel. It
// then takes only the heads of Q and K, and a lighter kernel takes the others.

#include <heddle/cuda/float8/passes.cuh>
#include <heddle/cuda/rotary/row.cuh>

#include <numeric>

namespace heddle::cuda::rotary {
namespace {

constexpr int kSummingBlocksPerSm = 3;

/// The heads that the kernel takes of each token.
struct Slots {
  explicit Slots(const PackedParams& params)
      : query_step(params.weight != nullptr && params.is_gated ? 2 : 1),
        of_queries(params.query_heads / query_step),
        count(params.weight != nullptr ? of_queries + params.key_heads : params.input.heads),
        lanes(lanes_for(params.input)) {}

  [[nodiscard]] HEDDLE_DEVICE int head_in(int slot) const {
    return slot + (smaller(slot, of_queries) * (query_step - 1));
  }

  /// The grid's rows are a multiple of the slots, so a lane has the same columns in each of its steps.
  [[nodiscard]] int summing_blocks() const {
    const int unit = count / std::gcd(count, kThreads / lanes);
    return std::max(kSummingBlocksPerSm * sm_count() / unit, 1) * unit;
  }

  int query_step;
  int of_queries;
  int count;
  int lanes;
};

/// Each thread's running sums of its entries. They lie in shared memory, since the registers are full.
struct Sums {
  HEDDLE_DEVICE void clear() {
    for (auto& of_entry : values) of_entry[thread_index()] = 0;
  }
  HEDDLE_DEVICE void add(int entry, float term) { values[entry][thread_index()] += term; }
  [[nodiscard]] HEDDLE_DEVICE Held totals() const {
    Held held;
    for (int i = 0; i < kHeld; ++i) held.values[i] = values[i][thread_index()];
    return held;
  }

  float values[kHeld][kThreads];
};

/// A block takes one step, unless it sums or repeats.
template <typename V, float8::Pass kPass, bool kHasNorm, bool kSumsWeights, bool kSumsRows>
__global__ void __launch_bounds__(kThreads, kSumsWeights || kSumsRows ? kSummingBlocksPerSm : 0)
    rotary_float8_kernel(const __grid_constant__ PackedParams params, const Slots slots, uint32_t rows_in_pass,
                         const __grid_constant__ float8::Copies copies) {
  if (!float8::begin_pass<kPass>(copies)) return;
  const HeadsView& all = params.grad_output;
  const uint32_t rows = kThreads / slots.lanes;
  const uint32_t own = thread_index() / slots.lanes;
  __shared__ Sums of_weights;
  __shared__ Sums of_rows;
  if constexpr (kSumsWeights) of_weights.clear();
  if constexpr (kSumsRows) of_rows.clear();
  const auto add_to_sums = [&](int i, float term) {
    if constexpr (kSumsWeights) of_weights.add(i, term);
  };
#pragma unroll 1
  for (uint32_t first = block_index() * rows; first < rows_in_pass; first += gridDim.x * rows) {
    const int head = slots.head_in(static_cast<int>((first + own) % slots.count));
    const int64_t number = (int64_t{(first + own) / slots.count} * row_step(kPass) * all.heads) + head;
    const bool is_key = head >= params.query_heads;
    const bool is_turned = is_key ? head < params.query_heads + params.key_heads : !params.is_gated || head % 2 == 0;
    const RowPart<V> part(params, slots.lanes, smaller(number, count_rows(all)));
    const Held x = kHasNorm ? part.load(params.input) : Held{};
    Held gradient = part.load(all);
    float8::PlainWriter<float8::Type::kE5m2, kPass> writer(copies);
    if (kHasNorm || is_turned) gradient = part.rotated(gradient, -1);
    if (kHasNorm) gradient = part.through_norm(gradient, x, is_key ? params.key_weight : params.weight, add_to_sums);
    gradient = float8::as_bfloat16(gradient);
    if (params.output.data != nullptr) part.store(params.output, gradient);
    part.store_with(gradient, [&](int column, const float8::Floats& vector) {
      writer.write((number * all.columns) + column, vector);
    });
    for (int i = 0; kSumsRows && i < kHeld; ++i) of_rows.add(i, gradient.values[i]);
    writer.finish();
    if (!kSumsWeights && !kSumsRows && kPass != float8::Pass::kRepeat) break;
  }
  const RowPart<V> part(params, slots.lanes, 0);
  const auto row = static_cast<int>((block_index() * rows) + own);
  if constexpr (kSumsWeights) part.store(params.partial_sums + (int64_t{row} * all.columns), of_weights.totals());
  if constexpr (kSumsRows) {
    const int64_t number = (int64_t{row / slots.count} * all.heads) + slots.head_in(row % slots.count);
    part.store(copies.partial_sums + (number * all.columns), of_rows.totals());
  }
}

template <float8::Pass kPass>
void launch_pass(PackedParams params, const float8::Copies& copies, cudaStream_t stream) {
  if (kPass == float8::Pass::kRepeat && params.output.data != nullptr) {
    // The result is there already, and may have replaced what it was computed from.
    return float8::pass_over_stored(kPass, params.output.data, {.width = static_cast<int>(copies.width)}, copies,
                                    /*partial_rows=*/0, stream);
  }
  if (kPass != float8::Pass::kCast) params.output = {};
  const Slots slots(params);
  constexpr bool kIsCast = kPass == float8::Pass::kCast;
  const bool sums_weights = kIsCast && params.partial_sums != nullptr;
  const bool sums_rows = kIsCast && copies.partial_sums != nullptr;
  const int64_t rows = ceil_div<int64_t>(copies.rows, row_step(kPass)) * slots.count;
  const int64_t shares =
      sums_weights || sums_rows ? slots.summing_blocks() : ceil_div<int64_t>(rows, kThreads / slots.lanes);
  with_flag(params.interleaved, [&]<bool kInterleaved>() {
    with_flag(params.weight != nullptr, [&]<bool kHasNorm>() {
      with_flag(sums_weights, [&]<bool kSumsWeights>() {
        using V = Variant<__nv_bfloat16, float8::kVector, kInterleaved>;
        constexpr bool kHasWeightSums = kIsCast && kHasNorm && kSumsWeights;
        launch("the rotation's kernel in FP8",
               sums_rows ? rotary_float8_kernel<V, kPass, kHasNorm, kHasWeightSums, kIsCast>
                         : rotary_float8_kernel<V, kPass, kHasNorm, kHasWeightSums, false>,
               float8::grid_of(kPass, shares, kThreads), stream, params, slots, static_cast<uint32_t>(rows), copies);
      });
    });
  });
  if (params.weight == nullptr) return;
  const int size = params.input.columns;
  const float8::ColumnRuns gates{size, size, slots.of_queries, 2 * size};
  const float8::ColumnRuns values{(params.query_heads + params.key_heads) * size, params.key_heads * size};
  const int64_t parts = sums_rows ? partial_rows(params) : 0;
  if (params.is_gated) float8::pass_over_stored(kPass, params.grad_output.data, gates, copies, parts, stream);
  float8::pass_over_stored(kPass, params.grad_output.data, values, copies, parts, stream);
}

}  // namespace

int64_t partial_rows(const PackedParams& params) {
  const Slots slots(params);
  return int64_t{slots.summing_blocks()} * (kThreads / slots.lanes) / slots.count;
}

void backward_to_float8(const PackedParams& params, const float8::Copies& copies, cudaStream_t stream) {
  float8::run_passes(copies, stream, [&]<float8::Pass kPass>() { launch_pass<kPass>(params, copies, stream); });
}

}  // namespace heddle::cuda::rotary
