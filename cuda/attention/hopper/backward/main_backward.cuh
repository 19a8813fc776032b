#pragma once

// The main backward kernel on Hopper. A block holds a tile of keys and values and streams queries, as in
// FlashAttention-2 (Dao, 2023) and FlashAttention-3 (Shah et al., 2024).
//
// Scores are computed transposed, a row per key, so that P and dS feed the dV and dK GEMMs straight from registers. The
// two warpgroups drift apart, and one's softmax overlaps the other's GEMMs.

#include <heddle/cuda/attention/common/bias_accumulator.cuh>
#include <heddle/cuda/attention/common/variant.cuh>
#include <heddle/cuda/attention/hopper/backward/key_gradients.cuh>

namespace heddle::cuda::attention {

template <typename V>
class BackwardConsumer {
 public:
  using Storage = BackwardStorage<V>;

  HEDDLE_DEVICE BackwardConsumer(const BackwardArguments& arguments, Storage& storage, int warp)
      : arguments_(arguments),
        params_(arguments.params),
        storage_(storage),
        stream_(storage.stream),
        warp_(warp),
        partial_dq_(arguments.params, storage, warp) {}

  HEDDLE_DEVICE void process(const WorkTile& work) {
    KeyGradients<V> sums(arguments_, storage_, work, warp_);
    const bool has_steps = work.kind == WorkTile::Kind::kSteps;
    if (has_steps) {
      key_stage_ = stream_.key_pipeline.wait(work.load_index);
      stream_.value_pipeline.wait(work.load_index);
      while (takes_step() ? run_step(work, sums) : skip_step(work)) {
      }
      if (partial_dq_.is_needed()) {
        partial_dq_.publish(step_count_ - 1);
        partial_dq_.template add<0>(work, step_count_ - 1, keys(work), [] {});
      }
      if (!Stream::stores_by_tma(params_)) stream_.key_pipeline.release(work.load_index);
    }
    sums.finish(keys(work), partial_dq_, step_count_);
  }

 private:
  using T = typename V::Element;
  using Stream = typename Storage::Stream;
  using Step = typename Stream::Step;
  static constexpr int kQueries = Stream::kQueries;
  static constexpr bool kSplitsGradients = Stream::kSplitsGradients;
  static constexpr int kChannels = V::kUsedChannels;

  /// The accumulators of latent heads leave so few registers that GEMMs overlap only those of the other warpgroup.
  static constexpr bool kIsTight = V::kHeadDim == kLatentHeadDim;
  /// An expression that is not a sum keeps Q K^T beside P and dS, for its tables' gradients.
  static constexpr bool kHoldsProducts = Generated::kSumsTables && Generated::kHasSlope && V::kHeadDim == 128;
  /// A step's queries are taken in parts, unless the variant leaves registers for them all.
  static constexpr int kPart =
      kIsTight || kHoldsProducts
          ? 32
          : (V::kModifiesScores || (V::kDropout && (V::kGathers || V::kChannelsFirst)) ? 64 : kQueries);
  /// Dropout runs on a whole step of 128 queries, which head size 64 alone has room for.
  static constexpr bool kDropsWhole = V::kDropout && kPart > 64;

  struct Part {
    PackedFragment<kPart> probabilities;
    PackedFragment<kPart> grad_scores;
  };

  /// Returns whether the warpgroup's keys see any of the next step's queries.
  HEDDLE_DEVICE bool takes_step() {
    if constexpr (!V::kSkipsSteps) return true;
    stream_.step_pipeline.wait(step_count_);
    return (stream_.steps.step(step_count_).flags & seen_by_half(warp_index() / kWarpgroupWarps)) != 0;
  }

  /// Lets go of a step that is only the other warpgroup's. Returns whether more steps follow.
  HEDDLE_DEVICE bool skip_step(const WorkTile& work) {
    const bool is_last = (stream_.steps.step(step_count_).flags & kLast) != 0;
    if (is_last) stream_.value_pipeline.release(work.load_index);
    stream_.step_pipeline.release(step_count_++);
    return !is_last;
  }

  /// Runs one step of the mainloop: its own dV and dK, and the previous step's dQ. Returns whether more steps follow.
  HEDDLE_DEVICE bool run_step(const WorkTile& work, KeyGradients<V>& sums) {
    const uint32_t stage = stream_.step_pipeline.wait(step_count_);
    TileFlags flags = stream_.steps.step(step_count_).flags;
    const bool owes = partial_dq_.is_needed() && (flags & kFirst) == 0;
#pragma unroll
    for (int row = 0; row < kQueries; row += kPart) {
      const bool is_last_part = row + kPart == kQueries;
      Part part = differentiate(work, sums, stage, flags, row, [&] {
        if (row == 0 && owes) partial_dq_.publish(step_count_ - 1);
      });
      if (kDropsWhole) flags = stream_.steps.step(step_count_).flags;  // Reloading saves a register.
      if (is_last_part && (flags & kLast) != 0) stream_.value_pipeline.release(work.load_index);
      if (!kDropsWhole && row == 0 && (flags & kFirst) != 0) sums.reclaim_buffers();
      if (partial_dq_.is_needed()) partial_dq_.share(step_count_, part.grad_scores, row);
      const auto start_dv_and_dk = [&] {
        sums.start_adding(part.probabilities, part.grad_scores, stream_.queries[stage].channels(0, row),
                          stream_.grad_outputs[stage].channels(0, row));
      };
      if (is_last_part && owes && !kIsTight) {
        partial_dq_.template add<2>(work, step_count_ - 1, keys(work), start_dv_and_dk);
      } else {
        start_dv_and_dk();
      }
    }
    sums.wait();
    if (kIsTight && owes) partial_dq_.template add<0>(work, step_count_ - 1, keys(work), [] {});
    stream_.step_pipeline.release(step_count_++);
    return (flags & kLast) == 0;
  }

  /// Returns P and dS of the step's queries from `row`. `meanwhile()` is called once the first GEMM runs.
  template <typename Meanwhile>
  HEDDLE_DEVICE Part differentiate(const WorkTile& work, const KeyGradients<V>& sums, uint32_t stage, TileFlags flags,
                                   int row, Meanwhile meanwhile) {
    const Step& step = stream_.steps.step(step_count_);
    const LseDeltaByColumn<kPart> lse_delta(&stream_.lse_delta[stage][row / kStrip]);
    Fragment<kPart> scores;
    Fragment<kPart> gradients;
    if constexpr (kSplitsGradients) {
      start_gemm<T, kChannels>(gradients, (sums.has_dk() ? values(work) : keys(work)).tokens(),
                               (sums.has_dk() ? stream_.grad_outputs : stream_.queries)[stage].tokens());
    } else {
      // Reading the index anew stops the compiler from keeping the keys' descriptors in registers.
      const int own_keys =
          kIsTight || V::kChannelsFirst ? warp_index() / kWarpgroupWarps * kWarpgroupRows : sums.key_row();
      start_gemm<T, kChannels>(scores, keys(work).tokens(own_keys), stream_.queries[stage].tokens(row));
      meanwhile();
      if (kIsTight && row > 0) wait_for_gemms<1>();  // The last part's P and dS are then free.
      start_gemm<T, V::kUsedValueChannels>(gradients, values(work).tokens(own_keys),
                                           stream_.grad_outputs[stage].tokens(row));
    }
    const Place<true> place{work.sequence,    step.head, step.query + row,
                            sums.first_key(), flags,     &stream_.steps.strips(step_count_)[row / kStrip]};
    const Prefetch<V, kPart, true> prefetch(params_.scores, place);
    const auto draws = draw_dropout<V, kPart>(step.dropout, params_.dropout, place);
    // A step with dropout is long, and the next work tile's keys must not wait for its end to get a buffer.
    if (kDropsWhole && (step.flags & kFirst) != 0) sums.reclaim_buffers();
    if constexpr (kSplitsGradients) {
      wait_for_gemms<0>(gradients);
      scores = pass_scores(gradients, sums.has_dk());
    } else {
      wait_for_gemms<1>(scores);
    }
    const auto wait_for_dp = [&] { wait_for_gemms<0>(gradients, scores); };
    if constexpr (kDropsWhole) {
      differentiate_and_drop<V>(scores, gradients, params_, place, lse_delta, draws, wait_for_dp);
      return {pack<T>(scores), pack<T>(gradients)};
    }
    differentiate_scores<V>(scores, gradients, params_, prefetch.added_to(place), lse_delta, draws, wait_for_dp,
                            /*sums_tables=*/sums.has_dk());
    if (V::kHasBiasAlone && params_.bias_accumulator != nullptr)
      HopperBiasAccumulator(params_, place.head).add(gradients, place);
    Part part{pack<T>(scores), pack<T>(gradients)};
    draws.drop(part.probabilities);
    return part;
  }

  /// Returns S to both warpgroups. The one for dV has computed S, and the one for dK has computed dP.
  HEDDLE_DEVICE Fragment<kPart> pass_scores(const AccumulatorPanel::Values& product, bool has_dk) {
    auto& pipeline = stream_.score_pipeline;
    AccumulatorPanel& panel = storage_.scores[warp_ % kWarpgroupWarps];
    if (has_dk) {
      pipeline.wait(step_count_);
      const AccumulatorPanel::Values scores = panel.read();
      pipeline.release(step_count_);
      return scores;
    }
    pipeline.acquire(step_count_);
    panel.write(product);
    pipeline.full_barrier(step_count_).arrive();
    return product;
  }

  /// Some variants leave no register for the keys' stage.
  [[nodiscard]] HEDDLE_DEVICE auto& keys(const WorkTile& work) const {
    constexpr bool kIsCrowded = V::kSkipsSteps || (V::kModifiesScores && V::kDropout);
    return stream_.keys[kIsCrowded ? stream_.key_pipeline.stage(work.load_index) : key_stage_];
  }
  [[nodiscard]] HEDDLE_DEVICE auto& values(const WorkTile& work) const {
    return stream_.values[stream_.value_pipeline.stage(work.load_index)];
  }

  const BackwardArguments& arguments_;
  const BackwardParams& params_;
  Storage& storage_;
  Stream& stream_;
  int warp_;
  PartialDq<V> partial_dq_;
  uint32_t step_count_ = 0;
  uint32_t key_stage_ = 0;
};

template <typename V>
__global__ void __launch_bounds__(WarpRoles<2>::kThreads, 1)
    main_backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  auto& storage = shared_storage<BackwardStorage<V>>();
  if (thread_index() == 0) storage.stream.init();
  WarpRoles<2>::run([&] { storage.stream.plan(arguments); },
                    [&](int warp) {
                      BackwardConsumer<V> consumer(arguments, storage, warp);
                      storage.stream.work_queue.for_each([&](const WorkTile& work) { consumer.process(work); });
                      tma_wait_for_stores();  // The block's shared memory must outlast its last copy.
                    },
                    [&](int spare) {
                      spare == 0 ? storage.stream.load(arguments)
                                 : arguments.preprocess.template run_on_spare_warp<V>(arguments.params,
                                                                                      storage.stream.spare_words);
                    });
}

}  // namespace heddle::cuda::attention
