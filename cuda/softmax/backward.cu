// From the saved output y and the incoming gradient g: y (g - sum(y g)), or g - exp(y) sum(g) after log-softmax.

#include <heddle/cuda/softmax/team.cuh>

namespace heddle::cuda::softmax {
namespace {

struct Sum {
  float value = 0;

  [[nodiscard]] HEDDLE_DEVICE Sum over_lanes(int lanes) const { return {sum_over_lanes(value, lanes)}; }
};

/// What forward saved of a chunk, and its incoming gradient.
template <typename Wide, typename T, bool kLog, bool kDropout>
struct Stored {
  PackedChunk<T> outputs;
  PackedChunk<Wide> gradients;
  PackedChunk<uint8_t> keeps;

  HEDDLE_DEVICE void read(const BackwardParams& params, const Team& team, int column) {
    outputs = team.read<T>(params.output, column);
    gradients = team.read<Wide>(params.grad_output, column);
    if constexpr (kDropout) keeps = team.read<uint8_t>(params.keeps, column);
  }

  /// Zero for an output that is a constant: dropped, or the logarithm of a hidden entry.
  [[nodiscard]] HEDDLE_DEVICE float gradient(int i) const {
    const bool constant = (kDropout && keeps[i] == 0) || (kLog && outputs[i] == -kInfinity);
    return constant ? 0 : gradients[i];
  }

  [[nodiscard]] HEDDLE_DEVICE float sum() const {
    float total = 0;
    for (int i = 0; i < kChunk; ++i) total += kLog ? gradient(i) : gradient(i) * outputs[i];
    return total;
  }

  HEDDLE_DEVICE void write(const BackwardParams& params, const Team& team, int column, float total) const {
    if (column >= team.columns()) return;
    const float factor = column < team.visible() ? params.scale * params.keep_scale : 0;
    Chunk<float> result;
    for (int i = 0; i < kChunk; ++i) {
      result.values[i] = factor * (kLog ? gradient(i) - (fast_exp(outputs[i]) * total) : outputs[i] * (gradient(i) - total));
    }
    team.write(params.grad_input, column, convert<T>(result));
  }
};

template <typename Piece, int kHeld>
__global__ void __launch_bounds__(kMaxThreads, 2)
    softmax_backward_kernel(const __grid_constant__ BackwardParams params, const TeamShape shape) {
  const Team team(params, shape);
  const auto for_each_later_chunk = [&](auto visit) {
    for (int number = kHeld; team.column(number) < team.columns(); ++number) {
      Piece piece;
      piece.read(params, team, team.column(number));
      visit(piece, team.column(number));
    }
  };

  Sum sum;
  for_each_later_chunk([&](const Piece& piece, int) { sum.value += piece.sum(); });
  Piece held[kHeld];
#pragma unroll
  for (int number = 0; number < kHeld; ++number) held[number].read(params, team, team.column(number));
  for (const Piece& piece : held) sum.value += piece.sum();

  const float total = team.reduce(sum).value;
#pragma unroll
  for (int number = 0; number < kHeld; ++number) {
    held[number].outputs.repack();
    held[number].gradients.repack();
    held[number].write(params, team, team.column(number), total);
  }
  for_each_later_chunk([&](const Piece& piece, int column) { piece.write(params, team, column, total); });
  team.leave();
}

}  // namespace

void backward(const BackwardParams& params, cudaStream_t stream) {
  with_types(params, [&]<typename Wide, typename T>() {
    const auto run = [&]<bool kLog, bool kDropout>() {
      constexpr int kHeld = kDropout ? 2 : kHeldChunks<Wide>;
      const TeamShape shape = TeamShape::of(params.columns, kHeld);
      launch("softmax's backward kernel", softmax_backward_kernel<Stored<Wide, T, kLog, kDropout>, kHeld>,
             shape.grid(params.lines), stream, params, shape);
    };
    if (params.log) return run.template operator()<true, false>();
    with_flag(params.keeps != nullptr, [&]<bool kDropout>() { run.template operator()<false, kDropout>(); });
  });
}

}  // namespace heddle::cuda::softmax
