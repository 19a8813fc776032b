// From the saved output y and the incoming gradient g, this computes y (g - sum(y g)), or g - exp(y) sum(g) after
// log-softmax.

#include <heddle/cuda/softmax/staged_row.cuh>

namespace heddle::cuda::softmax {
namespace {

struct Sum {
  float value = 0;

  [[nodiscard]] HEDDLE_DEVICE Sum over_lanes(int lanes) const { return {sum_over_lanes(value, lanes)}; }
};

template <typename Wide, typename T, bool kLog, bool kIsRegular>
__global__ void __launch_bounds__(kMaxThreads, 2)
    softmax_backward_kernel(const __grid_constant__ BackwardParams params, const TeamShape shape) {
  const Team team(params, shape, kIsRegular);
  const StagedRow<Wide> grad_output(team, params.grad_output, team.start(), 0);
  const StagedRow<T> output(team, params.output, team.start(), sizeof(Wide));
  const StagedRow<uint8_t> dropout_mask(team, params.dropout_mask, team.start(), sizeof(Wide) + sizeof(T));
  grad_output.start_copies();
  output.start_copies();
  if (params.dropout_mask != nullptr) dropout_mask.start_copies();
  wait_for_staging();

  // Calls `visit(i, y, g)`. An output that is a constant, being dropped or the logarithm of 0, passes on no gradient.
  const auto for_each_entry = [&](int number, int column, auto visit) {
    const Chunk<float> outputs = output.read(number, column);
    Chunk<float> gradients = grad_output.read(number, column);
    if (!kLog && params.dropout_mask != nullptr) {
      const Chunk<float> kept = dropout_mask.read(number, column);
      for (int i = 0; i < kChunk; ++i) gradients.values[i] = kept.values[i] != 0 ? gradients.values[i] : 0;
    }
    for (int i = 0; i < kChunk; ++i) {
      visit(i, outputs.values[i], kLog && outputs.values[i] == -kInfinity ? 0 : gradients.values[i]);
    }
  };

  Sum own;
  team.for_each_chunk(team.visible(), [&](int number, int column) {
    for_each_entry(number, column, [&](int, float y, float g) { own.value += kLog ? g : y * g; });
  });
  const float sum = team.reduce(own).value;
  const float factor = params.scale * params.keep_scale;

  team.for_each_chunk(team.columns(), [&](int number, int column) {
    Chunk<float> result{};
    if (column < team.visible()) {
      for_each_entry(number, column, [&](int i, float y, float g) {
        result.values[i] = factor * (kLog ? g - (fast_exp(y) * sum) : y * (g - sum));
      });
    }
    team.write(params.grad_input, column, convert<T>(result));
  });
}

}  // namespace

void backward(const BackwardParams& params, cudaStream_t stream) {
  with_types(params, [&]<typename Wide, typename T>() {
    // The dropout mask's byte is left out of the budget, which would otherwise hold an odd number of chunks.
    TeamShape shape = TeamShape::of(params, sizeof(Wide) + sizeof(T));
    if (params.dropout_mask != nullptr) shape.chunk_bytes += kChunk;
    shape.starts_at_end = true;  // The kernel before has left the last rows in the L2 cache.
    with_flag(params.log, [&]<bool kLog>() {
      with_flag(shape.is_regular(params.columns), [&]<bool kIsRegular>() {
        launch("softmax's backward kernel", softmax_backward_kernel<Wide, T, kLog, kIsRegular>,
               shape.grid(params.lines), stream, params, shape);
      });
    });
  });
}

}  // namespace heddle::cuda::softmax
