// In the forward pass for few keys, a warp takes 16 queries and needs one softmax for them, with no rescaling.

#include <heddle/cuda/attention/common/softmax.cuh>
#include <heddle/cuda/attention/sm80/few_keys/scores.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention::sm80::few_keys {
namespace {

template <typename V>
struct ForwardBlock {
  using T = typename V::Element;
  static constexpr int kBlocks = V::kKeys == 64 && V::kHeadDim == 32 ? 4 : 3;
  /// Loading a head's keys costs this many steps.
  static constexpr int kStepsPerPart = 1;

  struct OwnStep : Step<V> {
    T* outputs;

    HEDDLE_DEVICE OwnStep(const ForwardParams& params, const Partition& partition, Partition::Position position)
        : Step<V>(params, partition, position), outputs(this->first_query_in(params.output)) {}
  };

  Tile<T, kQueries, V::kHeadDim> queries[2];
  Tile<T, V::kKeys, V::kHeadDim> keys[2];
  Tile<T, V::kKeys, V::kHeadDim> values[2];
  Steps<OwnStep> steps;

  HEDDLE_DEVICE void run(const ForwardParams& params, const Partition& partition) {
    steps.for_each(
        params, partition, [&] { load(params, 0); },
        [&](const StepState& state) {
          const int head_ordinal = steps[state.number].head_ordinal;
          if (state.has_next) load(params, state.number + 1);
          if (first_row() >= state.queries) return;
          with_width<V>(state, [&]<int kWidth>() { attend<kWidth>(params, state, head_ordinal & 1); });
        });
  }

  HEDDLE_DEVICE void load(const ForwardParams& params, int number) {
    const OwnStep step = steps[number];
    queries[number & 1].template load<kThreads>(step.queries_at(step.queries, params.query));
    if ((step.flags & kFirst) == 0) return;
    keys[step.head_ordinal & 1].template load<kThreads>(step.visible_keys_at(step.keys, params.key));
    values[step.head_ordinal & 1].template load<kThreads>(step.visible_keys_at(step.values, params.value));
  }

  template <int kWidth>
  HEDDLE_DEVICE void attend(const ForwardParams& params, const StepState& state, int key_buffer) {
    const OwnStep& step = steps[state.number];
    Fragment<kWidth> scores[1] = {};
    const float scale = score(scores, queries[state.buffer()], keys[key_buffer], params.scores, step, state);
    OnlineSoftmax softmax;
    softmax.exponentiate_with_new_max(scores[0], {scale, scale}, 0);
    PackedFragment<kWidth> probabilities[1] = {pack<T>(scores[0])};
    if (params.dropout.seed != nullptr) {
      draw_dropout<V, kWidth>(step.dropout, params.dropout, step.place()).drop(probabilities[0]);
    }

    Fragment<V::kHeadDim> outputs[1] = {};
    WarpGemm<T>().accumulate_nn(outputs, probabilities, values[key_buffer].template rows_from<kWidth>(0), 0);
    softmax.finish(outputs[0], params.sinks != nullptr ? params.sinks[step.head] : -kInfinity,
                   params.dropout.keep_scale);
    const int row = first_row();
    queries[state.buffer()].store(row, outputs[0], step.queries_at(step.outputs, params.output).from(row));
    softmax.template save<T>(params, step.sequence, step.head, step.query + row);
  }
};

template <typename Block>
__global__ void __launch_bounds__(kThreads, Block::kBlocks)
    few_keys_forward_kernel(const __grid_constant__ ForwardParams params, const Partition partition) {
  shared_storage<Block>().run(params, partition);
}

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  with_shape(params, [&]<typename V>() {
    using Block = ForwardBlock<V>;
    const Partition partition = partition_for<Block>(params.geometry);
    launch("attention's forward kernel for few keys", few_keys_forward_kernel<Block>,
           {partition.blocks, kThreads, sizeof(Block)}, stream, params, partition);
  });
}

}  // namespace heddle::cuda::attention::sm80::few_keys
