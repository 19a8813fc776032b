// Attention's forward pass on Hopper. A block holds a tile of queries, 64 to a warpgroup, and streams keys and values.

#include <heddle/cuda/attention/hopper/kernels.h>
#include <heddle/cuda/attention/common/softmax.cuh>
#include <heddle/cuda/attention/hopper/key_stream.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename V, int kWarpgroupCount>
struct ForwardConfig : V {
  static constexpr int kWarpgroups = kWarpgroupCount;
  /// At the widest heads both warpgroups score the same queries, and each keeps half of the output's channels.
  static constexpr bool kSplitsChannels = V::kHeadDim > kMaxNarrowHeadDim;
  static constexpr int kQueries = (kSplitsChannels ? 1 : kWarpgroups) * kWarpgroupRows;
  static constexpr int kChannels = V::kUsedChannels / (kSplitsChannels ? 2 : 1);
  // Registers hold the output, the scores and the last step's weights, and must leave room for what the variant adds.
  static constexpr int kKeys =
      V::kHeadDim >= 256 || (V::kHeadDim == 128 && V::kDropout && (V::kModifiesScores || V::kGathers)) ? 64 : 128;
  static constexpr int kKeyStages = kSplitsChannels ? 1 : (V::kHeadDim == 64 ? 4 : 2);
  static constexpr int kQueryStages = V::kHeadDim >= 256 ? 1 : 2;
  static constexpr int kQueryTensors = 1;
  /// Two warpgroups are as fast left to themselves.
  static constexpr bool kTakesTurns = kWarpgroups == 3;
};

template <typename Config>
class ForwardConsumer {
 public:
  using Stream = KeyStream<Config>;

  HEDDLE_DEVICE ForwardConsumer(const ForwardParams& params, Stream& stream, int warp)
      : params_(params), stream_(stream), warp_(warp), turns_(warp) {}

  HEDDLE_DEVICE void process(const Work& work) {
    Output output{};
    OnlineSoftmax softmax;
    if (work.kind == Work::Kind::kSteps) attend(work, output, softmax);
    store(work, output, softmax);
  }

 private:
  using T = typename Config::Element;
  using Step = typename Stream::Step;
  using Output = Fragment<Config::kChannels>;
  using Scores = Fragment<Config::kKeys>;
  using Weights = PackedFragment<Config::kKeys>;

  /// The mainloop. A warpgroup starts step n's scores and step n - 1's output together, and its softmax then meets
  /// the other warpgroups' products.
  HEDDLE_DEVICE void attend(const Work& work, Output& output, OnlineSoftmax& softmax) {
    const auto& queries = stream_.queries[stream_.query_ring.wait(work.load)][0];
    const int query = first_query(work);
    Scores scores;
    Weights weights;
    Step step;

    const auto start_scores = [&](uint32_t stage) {
      step = stream_.steps.step(step_count_);
      // Reading the index anew stops the compiler from keeping the queries' descriptors in registers, where few are
      // left.
      const int warp = Config::kHeadDim > 64 && !Config::kIsPlain ? warp_index() : warp_;
      const int row = Config::kSplitsChannels ? 0 : warp / kWarpgroupWarps * kWarpgroupRows;
      start_product<T, Config::kUsedChannels>(scores, queries.tokens(row), stream_.keys[stage].tokens());
    };
    const auto start_output = [&](uint32_t number) {
      start_accumulating<T>(output, weights, stream_.values[stream_.value_ring.wait(number)].channels(first_channel()));
    };
    const auto place = [&] { return stream_.place(work, query, step, step_count_); };
    // A step's bias is read, and its random bits are drawn, while its scores are computed.
    const auto weigh_scores = [&]<bool kIsFirst>(std::bool_constant<kIsFirst>) {
      const EarlyBias<Config, Config::kKeys> bias(params_.scores, place());
      const auto draws = draw_dropout<Config, Config::kKeys>(work.dropout, params_.dropout, place());
      finish_products<kIsFirst ? 0 : 1>(scores);
      stream_.key_ring.release(step_count_);
      const float scale = apply_rules<Config>(scores, params_.scores, bias.added_to(place()), [](auto...) {});
      const uint32_t hidden = hidden_strips<Config, Config::kKeys>(place());
      if constexpr (kIsFirst) {
        softmax.weigh_exactly(scores, {scale, scale}, hidden);
        weights = pack<T>(scores);
      } else {
        finish_products<0>(output, weights);
        stream_.value_ring.release(step_count_ - 1);
        weights = softmax.weigh<T>(scores, scale, hidden, output);
      }
      draws.drop(weights);
    };

    start_scores(stream_.key_ring.wait(step_count_));
    weigh_scores(std::true_type());
    while ((step.flags & kLast) == 0) {
      const uint32_t stage = stream_.key_ring.wait(++step_count_);
      turns_.take([&] {
        start_scores(stage);
        start_output(step_count_ - 1);
      });
      weigh_scores(std::false_type());
    }

    stream_.query_ring.release(work.load);
    start_output(step_count_);
    finish_products<0>(output);
    stream_.value_ring.release(step_count_++);
  }

  HEDDLE_DEVICE void store(const Work& work, Output& output, OnlineSoftmax& softmax) {
    const Sequence& sequence = work.sequence;
    softmax.finish(output, params_.sinks != nullptr ? params_.sinks[work.head] : -kInfinity,
                   params_.dropout.keep_scale);
    store_query_rows<Config>(output, stream_.staging[warp_], params_.output, sequence, work.head, first_query(work),
                             first_channel());
    if (first_channel() == 0) softmax.save<T>(params_, sequence, work.head, first_query(work));
  }

  [[nodiscard]] HEDDLE_DEVICE int first_query(const Work& work) const {
    return work.start + ((Config::kSplitsChannels ? warp_ % kWarpgroupWarps : warp_) * kFragmentRows);
  }
  [[nodiscard]] HEDDLE_DEVICE int first_channel() const {
    return Config::kSplitsChannels ? warp_ / kWarpgroupWarps * Config::kChannels : 0;
  }

  const ForwardParams& params_;
  Stream& stream_;
  int warp_;
  Turns<Config::kTakesTurns ? Config::kWarpgroups : 1> turns_;
  uint32_t step_count_ = 0;
};

template <typename Config>
using ForwardArguments = typename KeyStream<Config>::template Arguments<ForwardParams>;

template <typename Config>
__global__ void __launch_bounds__(Roles<Config::kWarpgroups>::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardArguments<Config> arguments) {
  auto& stream = shared_storage<KeyStream<Config>>();
  if (thread_index() == 0) stream.init();
  Roles<Config::kWarpgroups>::run([&] { stream.plan(arguments); },
                                  [&](int warp) {
                                    ForwardConsumer<Config> consumer(arguments.params, stream, warp);
                                    stream.works.for_each([&](const Work& work) { consumer.process(work); });
                                  },
                                  [&](int spare) { stream.load(arguments, spare); });
}

template <typename Config>
void launch_forward(const ForwardParams& params, cudaStream_t stream) {
  constexpr const char* kName = "attention's forward kernel";
  const ForwardArguments<Config> arguments(params);
  if (arguments.schedule.size() > processor_count()) {
    check(cudaMemsetAsync(params.work_counter, 0, sizeof(uint32_t), stream), kName);
  }
  launch_persistent<KeyStream<Config>>(kName, forward_kernel<Config>, Roles<Config::kWarpgroups>::kThreads, arguments,
                                       stream);
}

/// Narrow heads are bound by the softmax. A third warpgroup hides more of it, unless its taller tile is mostly padding.
bool prefers_three_warpgroups(int queries) {
  constexpr double kSpeedup = 1.15;
  const auto padded = [&](int warpgroups) { return ceil_div(queries, warpgroups * kWarpgroupRows) * warpgroups; };
  return padded(3) < kSpeedup * padded(2);
}

}  // namespace

void forward(const ForwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    // Only the plain variant fits in a third warpgroup's registers.
    if constexpr (V::kHeadDim == 64 && V::kIsPlain) {
      if (prefers_three_warpgroups(params.geometry.max_queries)) {
        return launch_forward<ForwardConfig<V, 3>>(params, stream);
      }
    }
    launch_forward<ForwardConfig<V, 2>>(params, stream);
  });
}

}  // namespace heddle::cuda::attention
