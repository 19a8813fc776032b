// The main backward kernel on Hopper. A block holds a tile of keys and values and streams queries.
//
// Scores are computed transposed, a row per key, so that P and dS feed dV and dK straight from registers. Only dQ needs
// dS the other way round, and gets it through shared memory.

#include <heddle/cuda/attention/hopper/query_stream.cuh>
#include <heddle/cuda/attention/hopper/query_sums.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename V>
struct BackwardStorage {
  using Stream = QueryStream<V>;
  /// The two warpgroups take 64 keys each. At the widest heads both take the same keys, and half of the channels.
  static constexpr bool kSplitsChannels = Stream::kKeys == kWarpgroupRows;
  /// When one warpgroup reads the other's dS, a second buffer saves a barrier.
  static constexpr int kBuffers = kSplitsChannels ? 1 : 2;
  static constexpr bool kStagesSums = !kSplitsChannels;

  union Scratch {
    Staging staging;
    std::conditional_t<kStagesSums, WarpSums, Staging> sums;
  };

  Tile<2 * kWarpgroupRows, Stream::kQueries> grad_scores[kBuffers];
  Scratch scratch[Stream::Block::kConsumerWarps];
  Stream stream;
};

template <typename V>
class BackwardConsumer {
 public:
  using Storage = BackwardStorage<V>;

  HEDDLE_DEVICE BackwardConsumer(const BackwardParams& params, Storage& storage, int warp)
      : params_(params), storage_(storage), stream_(storage.stream), warp_(warp), warpgroup_(warp / kWarpgroupWarps) {}

  HEDDLE_DEVICE void process(const Work& work) {
    Sums grad_keys{};
    Sums grad_values{};
    if (work.kind == Work::Kind::kSteps) {
      stream_.key_ring.wait(work.load);
      while (run_step(work, grad_keys, grad_values)) {
      }
      stream_.key_ring.release(work.load);
    }
    // The staging space may still be on its way into dQ.
    wait_for_adding();
    __syncwarp();
    store(work, grad_keys, params_.scores.scale, params_.grad_key);
    store(work, grad_values, params_.dropout.keep_scale, params_.grad_value);
  }

 private:
  using T = typename V::Element;
  using Stream = typename Storage::Stream;
  using Step = typename Stream::Step;
  static constexpr int kQueries = Stream::kQueries;
  static constexpr bool kSplitsChannels = Storage::kSplitsChannels;
  static constexpr int kChannels = kSplitsChannels ? V::kHeadDim / 2 : V::kHeadDim;
  using Sums = Fragment<kChannels>;

  /// A step's queries are taken in parts of 64, unless the variant is plain and leaves registers for them all.
  static constexpr int kPart = V::kIsPlain ? kQueries : 64;
  /// Where no registers are left to keep dropout's bits while a bias is read.
  static constexpr bool kDrawsTwice = kSplitsChannels && V::kModifiesScores;
  static constexpr int kParts = kQueries / kPart;

  /// The mainloop's body: five products and the softmax's derivative. Returns whether more steps follow.
  HEDDLE_DEVICE bool run_step(const Work& work, Sums& grad_keys, Sums& grad_values) {
    const uint32_t stage = stream_.step_ring.wait(step_count_);
    const Step& step = stream_.steps[stage];
    const auto& queries = stream_.queries[stage];
    const auto& grad_outputs = stream_.grad_outputs[stage];
    const QueryGradient mode = params_.plan.query_gradient;
    const bool needs_queries = mode == QueryGradient::kAtomic || mode == QueryGradient::kOwned;

    PackedFragment<kPart> grad_scores;
    bool is_seen = true;
    const auto start_keys = [&](int part) {
      if (!is_seen) return start_nothing();
      start_accumulating<T>(grad_keys, grad_scores, queries.channels(first_channel(), part * kPart));
    };
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int strip = part * kPart / kStrip;
      if constexpr (V::kGathers && kParts > 1) is_seen = sees_any(work, &stream_.strips[stage][strip]);
      if (!is_seen) {
        if (needs_queries) share({}, part);
        continue;
      }
      Fragment<kPart> scores;
      Fragment<kPart> gradients;
      start_product<T, V::kHeadDim>(scores, stream_.keys.tokens(key_row()), queries.tokens(part * kPart));
      start_product<T, V::kHeadDim>(gradients, stream_.values.tokens(key_row()), grad_outputs.tokens(part * kPart));
      const Place<true> place{work.sequence,   step.head,  step.query + (part * kPart),
                              first_key(work), step.flags, &stream_.strips[stage][strip]};
      const auto draw = [&] { return draw_dropout<V, kPart>(step.dropout, params_.dropout, place); };
      const auto draws = draw();
      finish_products<1>(scores);
      differentiate_scores<V>(scores, gradients, params_, place, TermsByColumn<kPart>{&stream_.terms[stage][strip]},
                              draws, [&] { finish_products<0>(gradients, scores); });
      auto weights = pack<T>(scores);
      grad_scores = pack<T>(gradients);
      if (needs_queries) share(grad_scores, part);
      (kDrawsTwice ? draw() : draws).drop(weights);
      start_accumulating<T>(grad_values, weights, grad_outputs.channels(first_channel(), part * kPart));
      if (part + 1 < kParts) start_keys(part);
    }

    if (needs_queries) {
      wait_for_shares();
      WarpSums::Values grad_queries;
      start_query_gradient(grad_queries, 0);
      start_keys(kParts - 1);
      finish_products<1>(grad_queries);
      deliver(work, step, grad_queries, 0);
      if constexpr (kSplitsChannels) {
        start_query_gradient(grad_queries, 1);
        finish_products<0>(grad_queries);
        deliver(work, step, grad_queries, 1);
      }
      finish_products<0>(grad_keys, grad_values);
    } else {
      start_keys(kParts - 1);
      finish_products<0>(grad_keys, grad_values);
    }
    const bool more = (step.flags & kLast) == 0;
    stream_.step_ring.release(step_count_++);
    return more;
  }

  /// Whether the layout shows any of a part's four strips to any of the warpgroup's four.
  HEDDLE_DEVICE bool sees_any(const Work& work, const Strip* strips) const {
    const int lane = Lane().index;
    return __any_sync(kAllLanes, strips[lane % 4].is_seen_from(work.start + key_row() + (lane / 4 % 4 * kStrip)));
  }

  /// Puts a part of dS in shared memory.
  HEDDLE_DEVICE void share(const PackedFragment<kPart>& grad_scores, int part) {
    // A single buffer is free again once all of the warpgroup has finished the last step's dQ.
    if constexpr (kSplitsChannels) sync_at(1 + warpgroup_, kWarpgroupSize);
    storage_.grad_scores[step_count_ % Storage::kBuffers].write(warp_ * kFragmentRows, part * kPart, grad_scores);
  }

  /// Waits for the rows of dS, from other warps, that this warpgroup's dQ needs.
  HEDDLE_DEVICE void wait_for_shares() {
    fence_for_async_readers();
    kSplitsChannels ? sync_at(1 + warpgroup_, kWarpgroupSize) : sync_at(1, 2 * kWarpgroupSize);
  }

  // A step's dQ is cut into pieces of 64 queries by 64 channels: one for each warpgroup, or two at the widest heads.
  [[nodiscard]] HEDDLE_DEVICE int piece_query() const {
    return kQueries > kWarpgroupRows ? warpgroup_ * kWarpgroupRows : 0;
  }
  [[nodiscard]] HEDDLE_DEVICE int piece_channel(int piece) const {
    return kQueries > kWarpgroupRows ? 0 : (warpgroup_ * (V::kHeadDim / 2)) + (piece * kPanelColumns);
  }

  HEDDLE_DEVICE void start_query_gradient(WarpSums::Values& grad_queries, int piece) {
    const auto& grad_scores = storage_.grad_scores[step_count_ % Storage::kBuffers];
    start_product<T, Stream::kKeys>(
        grad_queries, columns_of(grad_scores, piece_query(), kSplitsChannels ? warpgroup_ * kWarpgroupRows : 0),
        stream_.keys.channels(piece_channel(piece)));
  }

  /// Adds this key tile's part of dQ to the other key tiles'.
  HEDDLE_DEVICE void deliver(const Work& work, const Step& step, WarpSums::Values& grad_queries, int piece) {
    const int row = piece_query() + (warp_ % kWarpgroupWarps * kStrip);
    const int channel = piece_channel(piece);
    if constexpr (V::kGathers) {
      const Strip strip = stream_.strips[stream_.step_ring.stage(step_count_)][row / kStrip];
      if (strip.seen_by() != 0) add_atomically(work, step, strip.position(), channel, grad_queries);
    } else if (params_.plan.query_gradient == QueryGradient::kAtomic) {
      add_atomically(work, step, step.query + row, channel, grad_queries);
    } else {
      add_as_owner(work, step, row, channel, grad_queries);
    }
  }

  /// An owner carries the sums in space of its own, which is small enough to stay in the cache.
  HEDDLE_DEVICE void add_as_owner(const Work& work, const Step& step, int row, int channel,
                                  WarpSums::Values& grad_queries) {
    const int64_t tile = (int64_t{block_index()} * params_.plan.carried_tiles) + step.number;
    WarpSums& carried = warp_sums<V::kHeadDim>(params_, (tile * (kQueries / kStrip)) + (row / kStrip), channel);
    if (work.start > 0) carried.add_to(grad_queries);
    if (work.start + Stream::kKeys < work.sequence.key_rows) return carried.write(grad_queries);
    grad_queries.scale(params_.scores.scale);
    store_query_rows<V>(grad_queries, storage_.scratch[warp_].staging, params_.grad_query, work.sequence, step.head,
                        step.query + row, channel);
  }

  HEDDLE_DEVICE void add_atomically(const Work& work, const Step& step, int query, int channel,
                                    const WarpSums::Values& values) {
    WarpSums& sums =
        warp_sums<V::kHeadDim>(params_, row_strip(params_.geometry, work.sequence, step.head, query), channel);
    if constexpr (Storage::kStagesSums) {
      WarpSums& staged = storage_.scratch[warp_].sums;
      wait_for_adding();
      __syncwarp();
      staged.write(values);
      fence_for_async_readers();
      __syncwarp();
      if (elect_one()) start_adding(&sums, &staged, sizeof(WarpSums));
    } else {
      sums.add_atomically(values);
    }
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
  uint32_t step_count_ = 0;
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
                });
}

}  // namespace

void key_gradients(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    if constexpr (has_fused_backward(V::kHeadDim, V::kChannelsFirst)) {
      launch_persistent<BackwardStorage<V>>("attention's backward kernel", key_gradients_kernel<V>, Roles<2>::kThreads,
                                            BackwardStorage<V>::Stream::arguments(params), stream);
    }
  });
}

}  // namespace heddle::cuda::attention
