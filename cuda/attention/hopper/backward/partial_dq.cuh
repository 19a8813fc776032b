#pragma once

// The main backward kernel computes its key tile's part of dQ = dS K here. That GEMM needs dS with a row per query, and
// from both warpgroups. It gets dS through shared memory, a step late, so that neither warpgroup waits for the other.

#include <heddle/cuda/attention/hopper/backward/accumulators.cuh>
#include <heddle/cuda/attention/hopper/backward/query_stream.cuh>

namespace heddle::cuda::attention {

template <typename V>
struct BackwardStorage {
  using Stream = QueryStream<V>;

  union Scratch {
    Staging staging;
    std::conditional_t<Stream::kCanAddDq, AccumulatorPanel, Staging> panel;
  };

  union {
    Tile<Stream::kCanAddDq ? Stream::kKeys : 8, Stream::kQueries> grad_scores[2];
    AccumulatorPanel scores[Stream::kSplitsGradients ? kWarpgroupWarps : 1];  ///< S, on its way between warpgroups
  };
  Scratch scratch[Stream::Block::kConsumerWarps];
  Stream stream;
};

/// For each step, a consumer warp calls `share`, `publish` and `add`. Each takes the step's number in the stream.
template <typename V>
class PartialDq {
 public:
  using Storage = BackwardStorage<V>;

  HEDDLE_DEVICE PartialDq(const BackwardParams& params, Storage& storage, int warp)
      : params_(params), storage_(storage), stream_(storage.stream), warp_(warp), warpgroup_(warp / kWarpgroupWarps) {}

  [[nodiscard]] HEDDLE_DEVICE bool is_needed() const {
    const QueryGradient way = params_.plan.query_gradient;
    return Stream::kCanAddDq && (way == QueryGradient::kAtomic || way == QueryGradient::kOwned);
  }

  /// Puts dS of the step's queries from `row` in shared memory.
  template <int kColumns>
  HEDDLE_DEVICE void share(uint32_t number, const PackedFragment<kColumns>& grad_scores, int row) {
    auto& pipeline = stream_.score_pipeline;
    // The step's parity would otherwise hold a register through the softmax, where these variants have none to spare.
    if constexpr (V::kHeadDim == 128 && V::kModifiesScores && V::kDropout) asm volatile("" : "+r"(number));
    if (row == 0) pipeline.acquire(number);
    storage_.grad_scores[pipeline.stage(number)].write(warp_ * kFragmentRows, row, grad_scores);
  }

  /// Hands a step's dS on to both warpgroups, and does a `send`. Both need a fence that takes hundreds of cycles, so
  /// they share one. A step that finishes its dQ starts to fetch what earlier key tiles have left.
  HEDDLE_DEVICE void publish(uint32_t number) {
    fence_shared_for_async_proxy();
    stream_.score_pipeline.full_barrier(number).arrive();
    send();
    if (!Stream::owns_dq(params_)) return;
    const TileFlags flags = stream_.steps.step(number).flags;
    if ((flags & kFirst) != 0) tma_wait_for_targets();
    if ((flags & (kResumes | kCarries)) != kResumes) return;
    tma_wait_for_stores();
    panel().fetch(accumulator(accumulator_strip(number), 0), first_piece_channels());
  }

  /// Computes a published step's part of dQ, and adds it to the other key tiles'. `start_others()` starts `kOthers`
  /// GEMMs, which run meanwhile.
  template <int kOthers, typename StartOthers>
  HEDDLE_DEVICE void add(const WorkTile& work, uint32_t number, const typename Storage::Stream::KeyTile& keys,
                         StartOthers start_others) {
    const auto& grad_scores = storage_.grad_scores[stream_.score_pipeline.wait(number)];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece >= pieces(number)) break;
      AccumulatorPanel::Values values;
      start_gemm<T, Stream::kKeys>(values, columns_of(grad_scores, piece_row() / kWarpgroupRows * kWarpgroupRows),
                                   keys.channels(piece_channel(piece)));
      if (piece == 0) start_others();
      const int strip = accumulator_strip(number);
      const TileFlags flags = Stream::kCanOwnDq ? stream_.steps.step(number).flags : kResumes | kCarries;
      piece == 0 ? wait_for_gemms<kOthers>(values) : wait_for_gemms<0>(values);
      if (piece + 1 == pieces(number)) stream_.score_pipeline.release(number);
      if (piece > 0) {
        AccumulatorPanel::add_atomically(&accumulator(strip, piece), values);
      } else if ((flags & kCarries) == 0) {
        finish(work, stream_.steps.step(number), values);
      } else if (!V::kGathers || strip >= 0) {
        tma_wait_for_stores();
        panel().write(values);
        staged_ = (2 * strip) + ((flags & kResumes) != 0 ? 1 : 0);
      }
    }
  }

  /// Starts the TMA copy or reduction of what the last `add` has left in the scratch space, as a group of its own. The
  /// caller must have fenced the scratch space for the async proxy.
  HEDDLE_DEVICE void send() {
    const int bytes = first_piece_channels() * kStrip * static_cast<int>(sizeof(float));
    __syncwarp();
    if (staged_ >= 0 && bytes > 0) {
      AccumulatorPanel* const target = &accumulator(staged_ >> 1, 0);
      if (elect_one())
        (staged_ & 1) != 0 ? tma_reduce_add(target, &panel(), bytes) : tma_store_bytes(target, &panel(), bytes);
    }
    tma_commit_stores();
    staged_ = -1;
  }

 private:
  using T = typename V::Element;
  using Stream = typename Storage::Stream;
  using Step = typename Stream::Step;
  static constexpr int kQueries = Stream::kQueries;

  // A step's dQ is cut into pieces of 64 queries by 64 channels, one for each warpgroup. Latent heads have three, and
  // the warpgroups take turns at the third.
  static constexpr int kPieces = V::kHeadDim == kLatentHeadDim ? 2 : 1;
  [[nodiscard]] HEDDLE_DEVICE int pieces(uint32_t number) const {
    return static_cast<int>(number % 2) == warpgroup_ ? kPieces : 1;
  }
  [[nodiscard]] HEDDLE_DEVICE int piece_row() const {
    return (kQueries > kWarpgroupRows ? warp_ : warp_ % kWarpgroupWarps) * kStrip;
  }
  [[nodiscard]] HEDDLE_DEVICE int piece_channel(int piece) const {
    if (kPieces > 1) return (piece == 0 ? warp_index() / kWarpgroupWarps : 2) * kPanelColumns;
    return kQueries > kWarpgroupRows ? 0 : warpgroup_ * kPanelColumns;
  }
  [[nodiscard]] HEDDLE_DEVICE int first_piece_channels() const {
    const int channels = ceil_div(params_.query.columns, 8) * 8;  // A panel lies in groups of 8.
    return kPieces > 1 ? kPanelColumns : smaller(channels - piece_channel(0), kPanelColumns);
  }

  HEDDLE_DEVICE AccumulatorPanel& panel() const {
    return reinterpret_cast<AccumulatorPanel&>(storage_.scratch[warp_].panel);
  }
  HEDDLE_DEVICE AccumulatorPanel& accumulator(int strip, int piece) const {
    return dq_accumulator_panel<V::kHeadDim>(params_, strip, piece_channel(piece));
  }

  /// Returns the strip of the dQ accumulator that has the warp's queries of a step, or -1 if the layout hides them.
  HEDDLE_DEVICE int accumulator_strip(uint32_t number) const {
    const int first = stream_.steps.step(number).first_strip;
    if constexpr (!V::kGathers) return first + (piece_row() / kStrip);
    const Strip strip = stream_.steps.strips(number)[piece_row() / kStrip];
    return strip.seen_by() != 0 ? first + (strip.position() / kStrip) : -1;
  }

  /// A block that owns dQ writes it with the last key tile that the queries see.
  HEDDLE_DEVICE void finish(const WorkTile& work, const Step& step, AccumulatorPanel::Values& values) {
    if ((step.flags & kResumes) != 0) {
      cuda::sm80::wait_for_own_loads();
      panel().add_to(values);
    }
    tma_wait_for_stores();
    values.scale(params_.scores.scale);
    store_query_rows<V>(values, storage_.scratch[warp_].staging, params_.grad_query, work.sequence, step.head,
                        step.query + piece_row(), piece_channel(0));
  }

  const BackwardParams& params_;
  Storage& storage_;
  Stream& stream_;
  int warp_;
  int warpgroup_;
  int staged_ = -1;  ///< twice the strip whose partial dQ waits in the scratch space, and 1 more if it is to be added
};

}  // namespace heddle::cuda::attention
