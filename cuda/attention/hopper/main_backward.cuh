#pragma once

// This is the main backward kernel on Hopper. A block holds a tile of keys and values and streams queries, as in
// FlashAttention-2 (Dao, 2023) and FlashAttention-3 (Shah et al., 2024).
//
// Scores are computed transposed, a row per key, so that P and dS feed the dV and dK GEMMs straight from registers. The
// two warpgroups drift apart, and one's softmax overlaps the other's GEMMs.

#include <heddle/cuda/attention/common/variant.cuh>
#include <heddle/cuda/attention/hopper/partial_dq.cuh>

namespace heddle::cuda::attention {

template <typename V>
class BackwardConsumer {
 public:
  using Storage = BackwardStorage<V>;

  HEDDLE_DEVICE BackwardConsumer(const BackwardParams& params, Storage& storage, int warp)
      : params_(params),
        storage_(storage),
        stream_(storage.stream),
        warp_(warp),
        warpgroup_(warp / kWarpgroupWarps),
        partial_dq_(params, storage, warp) {}

  HEDDLE_DEVICE void process(const WorkTile& work) {
    KeyAccumulator grad_keys{};
    ValueAccumulator grad_values{};
    const bool has_steps = work.kind == WorkTile::Kind::kSteps;
    if (has_steps) {
      key_stage_ = stream_.key_pipeline.wait(work.load_index);
      stream_.value_pipeline.wait(work.load_index);
      while (run_step(work, grad_keys, grad_values)) {
      }
      if (partial_dq_.is_needed()) partial_dq_.publish(step_count_ - 1);
    }
    // A TMA reduction into dQ may still be reading the staging space.
    tma_wait_for_stores();
    __syncwarp();
    epilogue(work, grad_keys, params_.scores.scale, params_.grad_key);
    epilogue(work, grad_values, params_.dropout.keep_scale, params_.grad_value);
    if (!has_steps) return;
    if (partial_dq_.is_needed()) {
      partial_dq_.template add<0>(work, step_count_ - 1, key_stage_, [] {});
      partial_dq_.flush();
    }
    stream_.key_pipeline.release(work.load_index);
  }

 private:
  using T = typename V::Element;
  using Stream = typename Storage::Stream;
  using Step = typename Stream::Step;
  static constexpr int kQueries = Stream::kQueries;
  static constexpr bool kSplitsChannels = Storage::kSplitsChannels;
  static constexpr int kChannels = kSplitsChannels ? V::kHeadDim / 2 : V::kUsedChannels;
  using KeyAccumulator = Fragment<kChannels>;
  using ValueAccumulator = Fragment<smaller(kChannels, V::kUsedValueChannels)>;

  /// The accumulators of latent heads leave so few registers that GEMMs overlap only those of the other warpgroup.
  static constexpr bool kIsTight = kChannels > 128;
  /// An expression that is not a sum keeps Q K^T beside P and dS, for its tables' gradients.
  static constexpr bool kKeepsProducts = Generated::kSumsTables && Generated::kHasSlope && kChannels > 64;
  /// A step's queries are taken in parts, unless the variant is plain and leaves registers for them all.
  static constexpr int kPart = kIsTight || kKeepsProducts ? 32 : (V::kIsPlain ? kQueries : 64);
  /// These variants have no registers left to keep dropout's bits while a bias is read.
  static constexpr bool kDrawsTwice = kSplitsChannels && V::kModifiesScores;

  struct Part {
    PackedFragment<kPart> probabilities;
    PackedFragment<kPart> grad_scores{};
  };

  /// Runs one step of the mainloop: its own dV and dK, and the previous step's dQ. Returns whether more steps follow.
  HEDDLE_DEVICE bool run_step(const WorkTile& work, KeyAccumulator& grad_keys, ValueAccumulator& grad_values) {
    const uint32_t stage = stream_.step_pipeline.wait(step_count_);
    const TileFlags flags = stream_.step(step_count_).flags;
    const bool owes = partial_dq_.is_needed() && (flags & kFirst) == 0;
#pragma unroll
    for (int row = 0; row < kQueries; row += kPart) {
      const bool is_last_part = row + kPart == kQueries;
      const bool is_seen = !V::kGathers || kPart == kQueries || sees_any(work, row);
      const auto meanwhile = [&] {
        if (row == 0 && owes) partial_dq_.publish(step_count_ - 1);
      };
      Part part;
      if (is_seen) {
        part = differentiate(work, stage, flags, row, meanwhile);
      } else {
        meanwhile();
      }
      if (is_last_part && (flags & kLast) != 0) stream_.value_pipeline.release(work.load_index);
      if (partial_dq_.is_needed()) partial_dq_.share(step_count_, part.grad_scores, row);
      const auto start_dv_and_dk = [&] {
        if (is_seen) {
          start_accumulating_gemm<T>(grad_values, part.probabilities,
                                     stream_.grad_outputs[stage].channels(first_channel(), row));
          start_accumulating_gemm<T>(grad_keys, part.grad_scores,
                                     stream_.queries[stage].channels(first_channel(), row));
        } else {
          start_empty_gemm();
          start_empty_gemm();
        }
      };
      if (is_last_part && owes && !kIsTight) {
        partial_dq_.template add<2>(work, step_count_ - 1, key_stage_, start_dv_and_dk);
      } else {
        start_dv_and_dk();
      }
    }
    wait_for_gemms<0>(grad_keys, grad_values);
    if (kIsTight && owes) partial_dq_.template add<0>(work, step_count_ - 1, key_stage_, [] {});
    stream_.step_pipeline.release(step_count_++);
    return (flags & kLast) == 0;
  }

  /// Returns P and dS of the step's queries from `row`. `meanwhile()` is called once the first GEMM runs.
  template <typename Meanwhile>
  HEDDLE_DEVICE Part differentiate(const WorkTile& work, uint32_t stage, TileFlags flags, int row,
                                   Meanwhile meanwhile) {
    const Step& step = stream_.step(step_count_);
    const LseDeltaByColumn<kPart> lse_delta(&stream_.lse_delta[stage][row / kStrip]);
    Fragment<kPart> scores;
    Fragment<kPart> gradients;
    // Reading the index anew stops the compiler from keeping the keys' descriptors in registers.
    const int own_keys = kIsTight ? warp_index() / kWarpgroupWarps * kWarpgroupRows : key_row();
    start_gemm<T, V::kUsedChannels>(scores, stream_.keys[key_stage_].tokens(own_keys),
                                    stream_.queries[stage].tokens(row));
    meanwhile();
    if (kIsTight && row > 0) wait_for_gemms<1>();  // This frees the last part's P and dS.
    start_gemm<T, V::kUsedValueChannels>(gradients, stream_.values.tokens(own_keys),
                                         stream_.grad_outputs[stage].tokens(row));
    const Place<true> place{work.sequence,   step.head, step.query + row,
                            first_key(work), flags,     &stream_.strips(step_count_)[row / kStrip]};
    const BiasPrefetch<V, kPart> bias(params_.scores, place);
    const auto draw = [&] { return draw_dropout<V, kPart>(step.dropout, params_.dropout, place); };
    const auto draws = draw();
    wait_for_gemms<1>(scores);
    differentiate_scores<V>(
        scores, gradients, params_, bias.added_to(place), lse_delta, draws,
        [&] { wait_for_gemms<0>(gradients, scores); }, /*sums_tables=*/first_channel() == 0);
    Part part{pack<T>(scores), pack<T>(gradients)};
    (kDrawsTwice ? draw() : draws).drop(part.probabilities);
    return part;
  }

  /// Returns whether the layout shows any of the four strips from `row` to any of the warpgroup's four.
  HEDDLE_DEVICE bool sees_any(const WorkTile& work, int row) const {
    const int lane = Lane().index;
    const Strip strip = stream_.strips(step_count_)[(row / kStrip) + (lane % 4)];
    return __any_sync(kAllLanes, strip.is_seen_from(work.start + key_row() + (lane / 4 % 4 * kStrip)));
  }

  template <int kColumns>
  HEDDLE_DEVICE void epilogue(const WorkTile& work, Fragment<kColumns>& accumulator, float factor,
                              const HeadsView& tensor) {
    const Sequence& sequence = work.sequence;
    const int row = sequence.key_offset + first_key(work);
    const int rows = sequence.key_rows - first_key(work);
    const int columns = tensor.columns - first_channel();
    accumulator.scale(factor);
    if (params_.plan.splits == 1) {
      return store_tokens<T, V::kChannelsFirst>(accumulator, storage_.scratch[warp_].staging, tensor, sequence.batch,
                                                work.head, row, first_channel(), rows);
    }
    float* corner =
        tensor.row<float>((work.split * params_.key.batch) + sequence.batch, work.head, row) + first_channel();
    store_float_rows(accumulator, corner, tensor.row_stride, rows, columns);
  }

  /// These return the warpgroup's first row in the key tile, its first channel, and the warp's first key.
  [[nodiscard]] HEDDLE_DEVICE int key_row() const { return kSplitsChannels ? 0 : warpgroup_ * kWarpgroupRows; }
  [[nodiscard]] HEDDLE_DEVICE int first_channel() const { return kSplitsChannels ? warpgroup_ * kChannels : 0; }
  [[nodiscard]] HEDDLE_DEVICE int first_key(const WorkTile& work) const {
    return work.start + key_row() + (warp_ % kWarpgroupWarps * kFragmentRows);
  }

  const BackwardParams& params_;
  Storage& storage_;
  Stream& stream_;
  int warp_;
  int warpgroup_;
  PartialDq<V> partial_dq_;
  uint32_t step_count_ = 0;
  uint32_t key_stage_ = 0;
};

template <typename V>
__global__ void __launch_bounds__(WarpRoles<2>::kThreads, 1)
    main_backward_kernel(const __grid_constant__ BackwardArguments arguments) {
  auto& storage = shared_storage<BackwardStorage<V>>();
  if (thread_index() == 0) storage.stream.init();
  WarpRoles<2>::run(
      [&] { storage.stream.produce(arguments); },
      [&](int warp) {
        BackwardConsumer<V> consumer(arguments.params, storage, warp);
        storage.stream.work_queue.for_each([&](const WorkTile& work) { consumer.process(work); });
        tma_wait_for_stores();  // The block's shared memory must outlast its last copy.
      },
      [&](int) { arguments.preprocess.template run_on_spare_warp<V>(arguments.params, storage.stream.spare_words); });
}

}  // namespace heddle::cuda::attention
