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

/// A block takes one step, unless it sums or repeats. The sums are of the weights' gradient, or without a norm of the
/// rows.
template <typename V, float8::Pass kPass, bool kHasNorm, bool kSums>
__global__ void __launch_bounds__(kThreads, kSums ? kSummingBlocksPerSm : 0)
    rotary_float8_kernel(const __grid_constant__ PackedParams params, const Slots slots, uint32_t rows_in_pass,
                         const __grid_constant__ float8::Copies copies) {
  if (!float8::begin_pass<kPass>(copies)) return;
  const HeadsView& all = params.grad_output;
  const uint32_t rows = kThreads / slots.lanes;
  const uint32_t own = thread_index() / slots.lanes;
  __shared__ float sums[kHeld][kThreads];  // The registers are full.
  for (int i = 0; kSums && i < kHeld; ++i) sums[i][thread_index()] = 0;
  const auto add_to_sums = [&](int i, float term) {
    if (kSums) sums[i][thread_index()] += term;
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
    for (int i = 0; !kHasNorm && i < kHeld; ++i) add_to_sums(i, gradient.values[i]);
    writer.finish();
    if (!kSums && kPass != float8::Pass::kRepeat) break;
  }
  if constexpr (kSums) {
    Held totals;
    for (int i = 0; i < kHeld; ++i) totals.values[i] = sums[i][thread_index()];
    const int64_t row = (block_index() * rows) + own;
    RowPart<V>(params, slots.lanes, 0).store(params.partial_sums + (row * all.columns), totals);
  }
}

template <float8::Pass kPass>
void launch_pass(PackedParams params, const float8::Copies& copies, cudaStream_t stream) {
  if (kPass == float8::Pass::kRepeat && params.output.data != nullptr) {
    // The result is there already, and may have replaced what it was computed from.
    return float8::pass_over_stored(kPass, params.output.data, {.width = static_cast<int>(copies.width)}, copies,
                                    stream);
  }
  if (kPass != float8::Pass::kCast) params.output = {};
  const Slots slots(params);
  const bool sums = kPass == float8::Pass::kCast && params.partial_sums != nullptr;
  const int64_t rows = ceil_div<int64_t>(copies.rows, row_step(kPass)) * slots.count;
  const int64_t shares = sums ? slots.summing_blocks() : ceil_div<int64_t>(rows, kThreads / slots.lanes);
  with_flag(params.interleaved, [&]<bool kInterleaved>() {
    with_flag(params.weight != nullptr, [&]<bool kHasNorm>() {
      using V = Variant<__nv_bfloat16, float8::kVector, kInterleaved>;
      launch("the rotation's kernel in FP8",
             sums ? rotary_float8_kernel<V, kPass, kHasNorm, kPass == float8::Pass::kCast>
                  : rotary_float8_kernel<V, kPass, kHasNorm, false>,
             float8::grid_of(kPass, shares, kThreads), stream, params, slots, static_cast<uint32_t>(rows), copies);
    });
  });
  if (params.weight == nullptr) return;
  const int size = params.input.columns;
  const float8::ColumnRuns gates{size, size, slots.of_queries, 2 * size};
  const float8::ColumnRuns values{(params.query_heads + params.key_heads) * size, params.key_heads * size};
  if (params.is_gated) float8::pass_over_stored(kPass, params.grad_output.data, gates, copies, stream);
  float8::pass_over_stored(kPass, params.grad_output.data, values, copies, stream);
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
