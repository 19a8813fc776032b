#pragma once

// Attention's forward pass on Hopper. A block holds a tile of queries, 64 to a warpgroup, and streams keys and
// values. Warp specialization, and the overlap of the softmax with the GEMMs, follow FlashAttention-3 (Shah
// et al., 2024).

#include <heddle/cuda/attention/common/softmax.cuh>
#include <heddle/cuda/attention/common/variant.cuh>
#include <heddle/cuda/attention/hopper/pipeline/key_stream.cuh>

namespace heddle::cuda::attention {

template <typename V, int kWarpgroupCount>
struct ForwardConfig : V {
  static constexpr int kWarpgroups = kWarpgroupCount;
  /// At the widest heads both warpgroups score the same queries, and each keeps half of the output's channels.
  static constexpr bool kSplitsChannels = V::kHeadDim > kMaxNarrowHeadDim;
  static constexpr int kQueries = (kSplitsChannels ? 1 : kWarpgroups) * kWarpgroupRows;
  static constexpr int kChannels = V::kUsedValueChannels / (kSplitsChannels ? 2 : 1);
  // Registers hold O, the scores and the last step's P, and must leave room for what the variant adds.
  static constexpr bool kIsCrowded = kWarpgroups == 3 || (V::kHeadDim == 128 && (V::kModifiesScores || V::kGathers));
  static constexpr int kKeys = V::kHeadDim >= 256 || (kIsCrowded && V::kDropout) ? 64 : 128;
  static constexpr int kKeyStages = kSplitsChannels ? 1 : (V::kHeadDim == 64 ? 4 : 2);
  static constexpr int kValueStages = kKeyStages;
  static constexpr bool kHasStaging = true;
  static constexpr int kQueryStages = V::kHeadDim > 128 ? 1 : 2;
  static constexpr int kQueryTensors = 1;
  /// Ping-pong scheduling pays only with three warpgroups.
  static constexpr bool kUsesPingPong = kWarpgroups == 3;
};

template <typename Config>
class ForwardConsumer {
 public:
  using Stream = KeyStream<Config>;

  HEDDLE_DEVICE ForwardConsumer(const ForwardParams& params, Stream& stream, int warp)
      : params_(params), stream_(stream), warp_(warp), ping_pong_(warp) {}

  HEDDLE_DEVICE void process(const WorkTile& work) {
    Output output{};
    OnlineSoftmax softmax;
    if (work.kind == WorkTile::Kind::kSteps) {
      if constexpr (Config::kGathers) {
        run_own_steps(work, output, softmax);
      } else {
        mainloop(work, output, softmax);
      }
    }
    epilogue(work, output, softmax);
  }

 private:
  using T = typename Config::Element;
  using Step = typename Stream::Step;
  using Output = Fragment<Config::kChannels>;
  using Scores = Fragment<Config::kKeys>;
  using Probabilities = PackedFragment<Config::kKeys>;

  /// A warpgroup starts step n's Q K^T GEMM and step n - 1's PV GEMM together, and its softmax then overlaps the other
  /// warpgroups' GEMMs. Returns whether the last step that it took ends the work tile.
  HEDDLE_DEVICE bool mainloop(const WorkTile& work, Output& output, OnlineSoftmax& softmax) {
    const auto& queries = stream_.queries[stream_.query_pipeline.wait(work.load_index)][0];
    const int query = first_query(work);
    Scores scores;
    Probabilities probabilities;
    Step step;

    const auto start_qk_gemm = [&](uint32_t stage) {
      step = stream_.steps.step(step_count_);
      // Reading the index anew stops the compiler from keeping the queries' descriptors in registers, where few are
      // left.
      const int warp = Config::kHeadDim > 64 && !Config::kIsPlain ? warp_index() : warp_;
      const int row = Config::kSplitsChannels ? 0 : warp / kWarpgroupWarps * kWarpgroupRows;
      start_gemm<T, Config::kUsedChannels>(scores, queries.tokens(row), stream_.keys[stage].tokens());
    };
    const auto start_pv_gemm = [&](uint32_t number) {
      start_accumulating_gemm<T>(output, probabilities,
                                 stream_.values[stream_.value_pipeline.wait(number)].channels(first_channel()));
    };
    const auto place = [&] { return stream_.place(work, query, step, step_count_); };
    // A step's bias is read, and its random bits are drawn, while its scores are computed.
    const auto run_softmax = [&]<bool kIsFirst>(std::bool_constant<kIsFirst>) {
      const Prefetch<Config, Config::kKeys, false> prefetch(params_.scores, place());
      const auto draws = draw_dropout<Config, Config::kKeys>(work.dropout, params_.dropout, place());
      wait_for_gemms<kIsFirst ? 0 : 1>(scores);
      stream_.key_pipeline.release(step_count_);
      const float scale = apply_rules<Config>(scores, params_.scores, prefetch.added_to(place()), [](auto...) {});
      const uint32_t hidden = hidden_strips<Config, Config::kKeys>(place());
      if constexpr (!kIsFirst) {
        wait_for_gemms<0>(output, probabilities);
        stream_.value_pipeline.release(step_count_ - 1);
      }
      if constexpr (kIsFirst && !Config::kGathers) {
        softmax.exponentiate_with_new_max(scores, {scale, scale}, hidden);
        probabilities = pack<T>(scores);
      } else {
        probabilities = softmax.exponentiate<T>(scores, scale, hidden, output);
      }
      draws.drop(probabilities);
    };

    start_qk_gemm(stream_.key_pipeline.wait(step_count_));
    run_softmax(std::true_type());
    while (takes_step_after(step)) {
      const uint32_t stage = stream_.key_pipeline.wait(++step_count_);
      ping_pong_.take_turn([&] {
        start_qk_gemm(stage);
        start_pv_gemm(step_count_ - 1);
      });
      run_softmax(std::false_type());
    }

    if (!Config::kGathers) stream_.query_pipeline.release(work.load_index);
    start_pv_gemm(step_count_);
    wait_for_gemms<0>(output);
    stream_.value_pipeline.release(step_count_++);
    return (step.flags & kLast) != 0;
  }

  [[nodiscard]] HEDDLE_DEVICE bool takes_step_after(Step step) const {
    return Config::kGathers ? (step.flags & next_is_seen_by_half(warp_ / kWarpgroupWarps)) != 0
                            : (step.flags & kLast) == 0;
  }

  /// Under a layout, the steps that only the other warpgroup sees cut the mainloop into stretches.
  HEDDLE_DEVICE void run_own_steps(const WorkTile& work, Output& output, OnlineSoftmax& softmax) {
    for (bool is_last = false; !is_last;) {
      is_last =
          stream_.is_for_this_warpgroup(step_count_) ? mainloop(work, output, softmax) : stream_.skip(step_count_++);
    }
    // A warpgroup may have taken no step, and a release before this wait could count toward the previous phase.
    stream_.query_pipeline.wait(work.load_index);
    stream_.query_pipeline.release(work.load_index);
  }

  HEDDLE_DEVICE void epilogue(const WorkTile& work, Output& output, OnlineSoftmax& softmax) {
    const Sequence& sequence = work.sequence;
    softmax.finish(output, params_.sinks != nullptr ? params_.sinks[work.head] : -kInfinity,
                   params_.dropout.keep_scale);
    store_query_rows<Config>(output, stream_.staging[warp_], params_.output, sequence, work.head, first_query(work),
                             first_channel());
    if (first_channel() == 0) softmax.save<T>(params_, sequence, work.head, first_query(work));
  }

  [[nodiscard]] HEDDLE_DEVICE int first_query(const WorkTile& work) const {
    return work.start + ((Config::kSplitsChannels ? warp_ % kWarpgroupWarps : warp_) * kFragmentRows);
  }
  [[nodiscard]] HEDDLE_DEVICE int first_channel() const {
    return Config::kSplitsChannels ? warp_ / kWarpgroupWarps * Config::kChannels : 0;
  }

  const ForwardParams& params_;
  Stream& stream_;
  int warp_;
  PingPong<Config::kUsesPingPong ? Config::kWarpgroups : 1> ping_pong_;
  uint32_t step_count_ = 0;
};

template <typename Config>
using ForwardArguments = typename KeyStream<Config>::template Arguments<ForwardParams>;

template <typename Config>
__global__ void __launch_bounds__(WarpRoles<Config::kWarpgroups>::kThreads, 1)
    attention_forward_kernel(const __grid_constant__ ForwardArguments<Config> arguments) {
  auto& stream = shared_storage<KeyStream<Config>>();
  if (thread_index() == 0) stream.init();
  WarpRoles<Config::kWarpgroups>::run(
      [&] { stream.plan(arguments); },
      [&](int warp) {
        ForwardConsumer<Config> consumer(arguments.params, stream, warp);
        stream.work_queue.for_each([&](const WorkTile& work) { consumer.process(work); });
      },
      [&](int spare) { stream.load(arguments, spare); });
}

}  // namespace heddle::cuda::attention
