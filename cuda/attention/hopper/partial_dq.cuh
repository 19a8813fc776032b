#pragma once

// The main backward kernel computes its key tile's part of dQ = dS K here. That GEMM needs dS with a row per query, and
// from both warpgroups. It gets dS through shared memory, a step late, so that neither warpgroup waits for the other.

#include <heddle/cuda/attention/hopper/dq_accumulator.cuh>
#include <heddle/cuda/attention/hopper/query_stream.cuh>

namespace heddle::cuda::attention {

template <typename V>
struct BackwardStorage {
  using Stream = QueryStream<V>;
  static constexpr int kWarps = Stream::Block::kConsumerWarps;
  /// The two warpgroups take 64 keys each. At the widest heads both take the same keys, and half of the channels.
  static constexpr bool kSplitsChannels = Stream::kKeys == kWarpgroupRows;
  static constexpr bool kStagesDq = !kSplitsChannels;

  union Scratch {
    Staging staging;
    std::conditional_t<kStagesDq, AccumulatorPanel, Staging> panel;
  };

  Tile<Stream::kKeys, Stream::kQueries> grad_scores[2];
  Scratch scratch[kWarps];
  Stream stream;
};

/// For each step, a consumer warp calls `share`, `publish` and `add`. Steps go by their number in the stream.
template <typename V>
class PartialDq {
 public:
  using Storage = BackwardStorage<V>;

  HEDDLE_DEVICE PartialDq(const BackwardParams& params, Storage& storage, int warp)
      : params_(params), storage_(storage), stream_(storage.stream), warp_(warp), warpgroup_(warp / kWarpgroupWarps) {}

  [[nodiscard]] HEDDLE_DEVICE bool is_needed() const {
    return params_.plan.query_gradient == QueryGradient::kAtomic ||
           params_.plan.query_gradient == QueryGradient::kOwned;
  }

  /// Puts dS of the step's queries from `row` in shared memory.
  template <int kColumns>
  HEDDLE_DEVICE void share(uint32_t number, const PackedFragment<kColumns>& grad_scores, int row) {
    auto& pipeline = stream_.grad_score_pipeline;
    if (row == 0) pipeline.acquire(number);
    if (!Storage::kSplitsChannels || warpgroup_ == 0) {
      storage_.grad_scores[pipeline.stage(number)].write(warp_ * kFragmentRows, row, grad_scores);
    }
  }

  /// Hands a step's dS on to both warpgroups, and does a `flush`. Both need a fence that takes hundreds of cycles, so
  /// they share one.
  HEDDLE_DEVICE void publish(uint32_t number) {
    fence_shared_for_async_proxy();
    stream_.grad_score_pipeline.full_barrier(number).arrive();
    send_staged_dq();
  }

  /// Computes a published step's part of dQ, and adds it to the other key tiles'. `start_others()` starts `kOthers`
  /// GEMMs, which run meanwhile.
  template <int kOthers, typename StartOthers>
  HEDDLE_DEVICE void add(const WorkTile& work, uint32_t number, uint32_t key_stage, StartOthers start_others) {
    const auto& grad_scores = storage_.grad_scores[stream_.grad_score_pipeline.wait(number)];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece >= pieces(number)) break;
      const int channel = piece_channel(piece);
      AccumulatorPanel::Values values;
      start_gemm<T, Stream::kKeys>(values, columns_of(grad_scores, piece_row() / kWarpgroupRows * kWarpgroupRows),
                                   stream_.keys[key_stage].channels(channel));
      if (piece == 0) start_others();
      const int strip = accumulator_strip(number);
      piece == 0 ? wait_for_gemms<kOthers>(values) : wait_for_gemms<0>(values);
      if (piece + 1 == pieces(number)) stream_.grad_score_pipeline.release(number);
      if (!V::kGathers && !kHasOddPiece && params_.plan.query_gradient == QueryGradient::kOwned) {
        add_as_owner(work, stream_.step(number), dq_accumulator_panel<V::kHeadDim>(params_, strip, channel), channel,
                     values);
      } else if (!V::kGathers || strip >= 0) {
        add_atomically(piece, strip, channel, values);
      }
    }
  }

  /// Starts the TMA reduction of what the last `add` has left in the scratch space.
  HEDDLE_DEVICE void flush() {
    fence_shared_for_async_proxy();
    send_staged_dq();
  }

 private:
  using T = typename V::Element;
  using Stream = typename Storage::Stream;
  using Step = typename Stream::Step;
  static constexpr int kQueries = Stream::kQueries;

  // A step's dQ is cut into pieces of 64 queries by 64 channels: one for each warpgroup, or two at the widest heads.
  // Latent heads have three, and the warpgroups take turns at the third.
  static constexpr bool kHasOddPiece = V::kHeadDim == kLatentHeadDim;
  static constexpr int kPieces = V::kHeadDim > 128 ? 2 : 1;
  [[nodiscard]] HEDDLE_DEVICE int pieces(uint32_t number) const {
    return kHasOddPiece && static_cast<int>(number % 2) != warpgroup_ ? 1 : kPieces;
  }
  [[nodiscard]] HEDDLE_DEVICE int piece_row() const {
    return (kQueries > kWarpgroupRows ? warp_ : warp_ % kWarpgroupWarps) * kStrip;
  }
  [[nodiscard]] HEDDLE_DEVICE int piece_channel(int piece) const {
    if (kHasOddPiece) return (piece == 0 ? warp_index() / kWarpgroupWarps : 2) * kPanelColumns;
    return kQueries > kWarpgroupRows ? 0 : (warpgroup_ * (V::kHeadDim / 2)) + (piece * kPanelColumns);
  }

  /// Returns the strip of the dQ accumulator that has the warp's queries of a step, or -1 if the layout hides them.
  HEDDLE_DEVICE int accumulator_strip(uint32_t number) const {
    const int first = stream_.step(number).first_strip;
    if constexpr (!V::kGathers) return first + (piece_row() / kStrip);
    const Strip strip = stream_.strips(number)[piece_row() / kStrip];
    return strip.seen_by() != 0 ? first + (strip.position() / kStrip) : -1;
  }

  /// A block that owns dQ keeps the accumulator in space of its own, which is small enough to stay in the L2 cache.
  HEDDLE_DEVICE void add_as_owner(const WorkTile& work, const Step& step, AccumulatorPanel& carried, int channel,
                                  AccumulatorPanel::Values& values) {
    if (work.start > 0) carried.add_to(values);
    if (work.start + Stream::kKeys < work.sequence.key_rows) return carried.write(values);
    values.scale(params_.scores.scale);
    store_query_rows<V>(values, storage_.scratch[warp_].staging, params_.grad_query, work.sequence, step.head,
                        step.query + piece_row(), channel);
  }

  HEDDLE_DEVICE void add_atomically(int piece, int strip, int channel, const AccumulatorPanel::Values& values) {
    if constexpr (Storage::kStagesDq) {
      if (piece > 0) return dq_accumulator_panel<V::kHeadDim>(params_, strip, channel).add_atomically(values);
      tma_wait_for_stores();
      __syncwarp();
      storage_.scratch[warp_].panel.write(values);
      staged_strip_ = strip;
    } else {
      dq_accumulator_panel<V::kHeadDim>(params_, strip, channel).add_atomically(values);
    }
  }

  /// The caller must have fenced the scratch space for the async proxy.
  HEDDLE_DEVICE void send_staged_dq() {
    if (!Storage::kStagesDq || staged_strip_ < 0) return;
    const int channels = smaller(V::kUsedChannels - piece_channel(0), kPanelColumns);
    AccumulatorPanel& panel = dq_accumulator_panel<V::kHeadDim>(params_, staged_strip_, piece_channel(0));
    __syncwarp();
    if (elect_one()) tma_reduce_add(&panel, &storage_.scratch[warp_].panel, channels * kStrip * sizeof(float));
    staged_strip_ = -1;
  }

  const BackwardParams& params_;
  Storage& storage_;
  Stream& stream_;
  int warp_;
  int warpgroup_;
  int staged_strip_ = -1;  ///< the strip whose partial dQ waits in the scratch space
};

}  // namespace heddle::cuda::attention
