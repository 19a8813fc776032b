// The main backward kernel on Hopper. A block holds a tile of keys and values and streams queries.
//
// Scores are computed transposed, a row per key, so that P and dS feed dV and dK straight from registers. The two
// warpgroups drift apart, and one's softmax meets the other's products.

#include <heddle/cuda/attention/hopper/query_parts.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {
namespace {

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
        query_parts_(params, storage, warp) {}

  HEDDLE_DEVICE void process(const Work& work) {
    Sums grad_keys{};
    Sums grad_values{};
    const bool has_steps = work.kind == Work::Kind::kSteps;
    if (has_steps) {
      key_stage_ = stream_.key_ring.wait(work.load);
      stream_.value_ring.wait(work.load);
      while (run_step(work, grad_keys, grad_values)) {
      }
      if (query_parts_.are_needed()) query_parts_.publish(step_count_ - 1);
    }
    // The staging space may still be on its way into dQ.
    wait_for_sending();
    __syncwarp();
    store(work, grad_keys, params_.scores.scale, params_.grad_key);
    store(work, grad_values, params_.dropout.keep_scale, params_.grad_value);
    if (!has_steps) return;
    if (query_parts_.are_needed()) {
      query_parts_.template add<0>(work, step_count_ - 1, key_stage_, [] {});
      query_parts_.flush();
    }
    stream_.key_ring.release(work.load);
  }

 private:
  using T = typename V::Element;
  using Stream = typename Storage::Stream;
  using Step = typename Stream::Step;
  static constexpr int kQueries = Stream::kQueries;
  static constexpr bool kSplitsChannels = Storage::kSplitsChannels;
  static constexpr int kChannels = kSplitsChannels ? V::kHeadDim / 2 : V::kUsedChannels;
  using Sums = Fragment<kChannels>;

  /// A step's queries are taken in parts of 64, unless the variant is plain and leaves registers for them all.
  static constexpr int kPart = V::kIsPlain ? kQueries : 64;
  /// Where no registers are left to keep dropout's bits while a bias is read.
  static constexpr bool kDrawsTwice = kSplitsChannels && V::kModifiesScores;

  struct Part {
    PackedFragment<kPart> weights;
    PackedFragment<kPart> grad_scores{};
  };

  /// The mainloop's body: the step's dV and dK, and the previous step's dQ. Returns whether more steps follow.
  HEDDLE_DEVICE bool run_step(const Work& work, Sums& grad_keys, Sums& grad_values) {
    const uint32_t stage = stream_.step_ring.wait(step_count_);
    const TileFlags flags = stream_.step(step_count_).flags;
    const bool owes = query_parts_.are_needed() && (flags & kFirst) == 0;
#pragma unroll
    for (int row = 0; row < kQueries; row += kPart) {
      const bool is_last_part = row + kPart == kQueries;
      const bool is_seen = !V::kGathers || kPart == kQueries || sees_any(work, row);
      const auto meanwhile = [&] {
        if (row == 0 && owes) query_parts_.publish(step_count_ - 1);
      };
      Part part;
      if (is_seen) {
        part = differentiate(work, stage, flags, row, meanwhile);
      } else {
        meanwhile();
      }
      if (is_last_part && (flags & kLast) != 0) stream_.value_ring.release(work.load);
      if (query_parts_.are_needed()) query_parts_.share(step_count_, part.grad_scores, row);
      const auto start_sums = [&] {
        if (is_seen) {
          start_accumulating<T>(grad_values, part.weights, stream_.grad_outputs[stage].channels(first_channel(), row));
          start_accumulating<T>(grad_keys, part.grad_scores, stream_.queries[stage].channels(first_channel(), row));
        } else {
          start_nothing();
          start_nothing();
        }
      };
      if (is_last_part && owes) {
        query_parts_.template add<2>(work, step_count_ - 1, key_stage_, start_sums);
      } else {
        start_sums();
      }
    }
    finish_products<0>(grad_keys, grad_values);
    stream_.step_ring.release(step_count_++);
    return (flags & kLast) == 0;
  }

  /// P and dS of the step's queries from `row`. `meanwhile()` is called once the first product runs.
  template <typename Meanwhile>
  HEDDLE_DEVICE Part differentiate(const Work& work, uint32_t stage, TileFlags flags, int row, Meanwhile meanwhile) {
    const Step& step = stream_.step(step_count_);
    const TermsByColumn<kPart> terms(&stream_.terms[stage][row / kStrip]);
    Fragment<kPart> scores;
    Fragment<kPart> gradients;
    start_product<T, V::kUsedChannels>(scores, stream_.keys[key_stage_].tokens(key_row()),
                                       stream_.queries[stage].tokens(row));
    meanwhile();
    start_product<T, V::kUsedChannels>(gradients, stream_.values.tokens(key_row()),
                                       stream_.grad_outputs[stage].tokens(row));
    const Place<true> place{work.sequence,   step.head, step.query + row,
                            first_key(work), flags,     &stream_.strips(step_count_)[row / kStrip]};
    const EarlyBias<V, kPart> bias(params_.scores, place);
    const auto draw = [&] { return draw_dropout<V, kPart>(step.dropout, params_.dropout, place); };
    const auto draws = draw();
    finish_products<1>(scores);
    differentiate_scores<V>(scores, gradients, params_, bias.added_to(place), terms, draws,
                            [&] { finish_products<0>(gradients, scores); });
    Part part{pack<T>(scores), pack<T>(gradients)};
    (kDrawsTwice ? draw() : draws).drop(part.weights);
    return part;
  }

  /// Whether the layout shows any of the four strips from `row` to any of the warpgroup's four.
  HEDDLE_DEVICE bool sees_any(const Work& work, int row) const {
    const int lane = Lane().index;
    const Strip strip = stream_.strips(step_count_)[(row / kStrip) + (lane % 4)];
    return __any_sync(kAllLanes, strip.is_seen_from(work.start + key_row() + (lane / 4 % 4 * kStrip)));
  }

  HEDDLE_DEVICE void store(const Work& work, Sums& sums, float factor, const HeadsView& tensor) {
    const Sequence& sequence = work.sequence;
    const int row = sequence.key_offset + first_key(work);
    const int rows = sequence.key_rows - first_key(work);
    const int columns = tensor.columns - first_channel();
    sums.scale(factor);
    if (params_.plan.splits == 1) {
      return store_tokens<T, V::kChannelsFirst>(sums, storage_.scratch[warp_].staging, tensor, sequence.batch,
                                                work.head, row, first_channel(), rows);
    }
    float* corner =
        tensor.row<float>((work.split * params_.key.batch) + sequence.batch, work.head, row) + first_channel();
    store_float_rows(sums, corner, tensor.row_stride, rows, columns);
  }

  /// The warpgroup's first row in the key tile, its first channel, and the warp's first key.
  [[nodiscard]] HEDDLE_DEVICE int key_row() const { return kSplitsChannels ? 0 : warpgroup_ * kWarpgroupRows; }
  [[nodiscard]] HEDDLE_DEVICE int first_channel() const { return kSplitsChannels ? warpgroup_ * kChannels : 0; }
  [[nodiscard]] HEDDLE_DEVICE int first_key(const Work& work) const {
    return work.start + key_row() + (warp_ % kWarpgroupWarps * kFragmentRows);
  }

  const BackwardParams& params_;
  Storage& storage_;
  Stream& stream_;
  int warp_;
  int warpgroup_;
  QueryParts<V> query_parts_;
  uint32_t step_count_ = 0;
  uint32_t key_stage_ = 0;
};

template <typename V>
__global__ void __launch_bounds__(Roles<2>::kThreads, 1)
    key_gradients_kernel(const __grid_constant__ BackwardArguments arguments) {
  auto& storage = shared_storage<BackwardStorage<V>>();
  if (thread_index() == 0) storage.stream.init();
  Roles<2>::run([&] { storage.stream.produce(arguments); },
                [&](int warp) {
                  BackwardConsumer<V> consumer(arguments.params, storage, warp);
                  storage.stream.works.for_each([&](const Work& work) { consumer.process(work); });
                  wait_for_sending();  // The block's shared memory must outlast its last copy.
                },
                [&](int) { arguments.rows.template prepare<V>(arguments.params, storage.stream.spare_words); });
}

}  // namespace

void key_gradients(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    if constexpr (has_fused_backward(V::kHeadDim, V::kChannelsFirst)) {
      const BackwardArguments arguments = BackwardStorage<V>::Stream::arguments(params);
      arguments.rows.prepare_first(params, stream);
      launch_persistent<BackwardStorage<V>>("attention's backward kernel", key_gradients_kernel<V>, Roles<2>::kThreads,
                                            arguments, stream);
    }
  });
}

}  // namespace heddle::cuda::attention
