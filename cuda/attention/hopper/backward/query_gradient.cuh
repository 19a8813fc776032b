#pragma once

// The kernel that computes dQ without atomics. As in the forward pass, a block holds a tile of queries and streams keys
// and values. It also preprocesses its queries while they arrive, so it runs before the main backward kernel.

#include <heddle/cuda/attention/common/preprocess.cuh>
#include <heddle/cuda/attention/common/variant.cuh>
#include <heddle/cuda/attention/hopper/pipeline/key_stream.cuh>

namespace heddle::cuda::attention {

template <typename V>
struct QueryGradientConfig : V {
  static constexpr int kWarpgroups = 2;
  static constexpr int kQueries = kWarpgroups * kWarpgroupRows;
  // Registers hold dQ, S and dP, and must leave room for what the variant adds.
  static constexpr int kKeys = V::kHeadDim <= 128 && !V::kModifiesScores && !V::kDropout ? 128 : 64;
  /// Under a layout the warpgroups may take the steps in turn, so they get as many buffers as fit.
  static constexpr int kKeyStages = V::kHeadDim == 64 || (V::kGathers && V::kHeadDim == 128 && kKeys == 64) ? 4 : 2;
  /// The widest heads leave no room for a second tile of values, which a step needs only briefly, or for staging.
  static constexpr int kValueStages = V::kHeadDim == 256 ? 1 : kKeyStages;
  static constexpr bool kHasStaging = V::kHeadDim < 256;
  static constexpr int kQueryStages = V::kHeadDim == 64 ? 2 : 1;
  static constexpr int kQueryTensors = 2;
};

template <typename Config>
class QueryGradientConsumer {
 public:
  HEDDLE_DEVICE QueryGradientConsumer(const BackwardParams& params, KeyStream<Config>& stream, int warp)
      : params_(params), stream_(stream), warp_(warp) {}

  HEDDLE_DEVICE void process(const WorkTile& work) {
    const int query = work.start + (warp_ * kFragmentRows);
    const LseDeltaByRow lse_delta(preprocess_strips<T, Config::kChannelsFirst, /*kLanes=*/Config::kHeadDim / 8>(
        params_, {work.sequence, work.head, work.start}, warp_, 1, Config::kHeadDim));
    Fragment<Config::kUsedChannels> grad_queries{};
    if (work.kind == WorkTile::Kind::kSteps) mainloop(work, query, lse_delta, grad_queries);
    grad_queries.scale(params_.scores.scale);
    const HeadsView& tensor = params_.grad_query;
    const Sequence& sequence = work.sequence;
    if constexpr (Config::kHasStaging) {
      store_query_rows<Config>(grad_queries, stream_.staging[warp_], tensor, sequence, work.head, query);
    } else {
      store_pairs(grad_queries, tensor.row<T>(sequence.batch, work.head, sequence.query_offset + query),
                  tensor.row_stride, sequence.query_length - query, tensor.columns);
    }
  }

 private:
  using T = typename Config::Element;

  HEDDLE_DEVICE void mainloop(const WorkTile& work, int query, const LseDeltaByRow& lse_delta,
                              Fragment<Config::kUsedChannels>& grad_queries) {
    const auto& [queries, grad_outputs] = stream_.queries[stream_.query_pipeline.wait(work.load_index)];
    for (bool last = false; !last; ++step_count_) {
      if (!stream_.is_for_this_warpgroup(step_count_)) {
        last = stream_.skip(step_count_);
        continue;
      }
      const uint32_t stage = stream_.key_pipeline.wait(step_count_);
      const Place<false> place = stream_.place(work, query, stream_.steps.step(step_count_), step_count_);
      last = (place.flags & kLast) != 0;

      // Reading the index anew stops the compiler from keeping the descriptors in registers, where few are left.
      const int row =
          (Config::kHeadDim == 256 && Config::kDropout ? warp_index() : warp_) / kWarpgroupWarps * kWarpgroupRows;
      Fragment<Config::kKeys> scores;
      Fragment<Config::kKeys> gradients;
      start_gemm<T, Config::kUsedChannels>(scores, queries.tokens(row), stream_.keys[stage].tokens());
      const auto& values = stream_.values[stream_.value_pipeline.wait(step_count_)];
      start_gemm<T, Config::kUsedChannels>(gradients, grad_outputs.tokens(row), values.tokens());
      const auto draws = draw_dropout<Config, Config::kKeys>(work.dropout, params_.dropout, place);
      wait_for_gemms<1>(scores);
      differentiate_scores<Config>(scores, gradients, params_, place, lse_delta, draws, [&] {
        wait_for_gemms<0>(gradients, scores);
        stream_.value_pipeline.release(step_count_);
      });

      auto grad_scores = pack<T>(gradients);
      start_accumulating_gemm<T>(grad_queries, grad_scores, stream_.keys[stage].channels());
      wait_for_gemms<0>(grad_queries);
      stream_.key_pipeline.release(step_count_);
    }
    stream_.query_pipeline.release(work.load_index);
  }

  const BackwardParams& params_;
  KeyStream<Config>& stream_;
  int warp_;
  uint32_t step_count_ = 0;
};

template <typename Config>
using QueryGradientArguments = typename KeyStream<Config>::template Arguments<BackwardParams>;

template <typename Config>
__global__ void __launch_bounds__(WarpRoles<2>::kThreads, 1)
    query_gradient_kernel(const __grid_constant__ QueryGradientArguments<Config> arguments) {
  auto& stream = shared_storage<KeyStream<Config>>();
  if (thread_index() == 0) stream.init();
  WarpRoles<2>::run([&] { stream.plan(arguments); },
                    [&](int warp) {
                      QueryGradientConsumer<Config> consumer(arguments.params, stream, warp);
                      stream.work_queue.for_each([&](const WorkTile& work) { consumer.process(work); });
                    },
                    [&](int spare) { stream.load(arguments, spare); });
}

}  // namespace heddle::cuda::attention
