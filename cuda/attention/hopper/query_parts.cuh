#pragma once

// The main backward kernel's share of dQ = dS K. That product needs dS with a row per query, and from both warpgroups.
// It gets it through shared memory, a step late, so that neither warpgroup waits for the other.

#include <heddle/cuda/attention/hopper/query_stream.cuh>
#include <heddle/cuda/attention/hopper/query_sums.cuh>

namespace heddle::cuda::attention {

template <typename V>
struct BackwardStorage {
  using Stream = QueryStream<V>;
  static constexpr int kWarps = Stream::Block::kConsumerWarps;
  /// The two warpgroups take 64 keys each. At the widest heads both take the same keys, and half of the channels.
  static constexpr bool kSplitsChannels = Stream::kKeys == kWarpgroupRows;
  static constexpr bool kStagesSums = !kSplitsChannels;

  union Scratch {
    Staging staging;
    std::conditional_t<kStagesSums, WarpSums, Staging> sums;
  };

  Tile<Stream::kKeys, Stream::kQueries> grad_scores[2];
  Scratch scratch[kWarps];
  Stream stream;
};

/// For each step, a consumer warp calls `share`, `publish` and `add`. Steps go by their number in the stream.
template <typename V>
class QueryParts {
 public:
  using Storage = BackwardStorage<V>;

  HEDDLE_DEVICE QueryParts(const BackwardParams& params, Storage& storage, int warp)
      : params_(params), storage_(storage), stream_(storage.stream), warp_(warp), warpgroup_(warp / kWarpgroupWarps) {}

  [[nodiscard]] HEDDLE_DEVICE bool are_needed() const {
    return params_.plan.query_gradient == QueryGradient::kAtomic ||
           params_.plan.query_gradient == QueryGradient::kOwned;
  }

  /// Puts dS of the step's queries from `row` in shared memory.
  template <int kColumns>
  HEDDLE_DEVICE void share(uint32_t number, const PackedFragment<kColumns>& grad_scores, int row) {
    auto& ring = stream_.grad_score_ring;
    if (row == 0) ring.acquire(number);
    if (!Storage::kSplitsChannels || warpgroup_ == 0) {
      storage_.grad_scores[ring.stage(number)].write(warp_ * kFragmentRows, row, grad_scores);
    }
  }

  /// Hands a step's dS on to both warpgroups, and does a `flush`. Their fence takes hundreds of cycles, so they share
  /// it.
  HEDDLE_DEVICE void publish(uint32_t number) {
    fence_for_async_readers();
    stream_.grad_score_ring.filled(number).arrive();
    send_staged_sums();
  }

  /// Computes a published step's part of dQ, and adds it to the other key tiles'. `start_others()` starts `kOthers`
  /// products, which run meanwhile.
  template <int kOthers, typename StartOthers>
  HEDDLE_DEVICE void add(const Work& work, uint32_t number, uint32_t key_stage, StartOthers start_others) {
    const auto& grad_scores = storage_.grad_scores[stream_.grad_score_ring.wait(number)];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int channel = piece_channel(piece);
      WarpSums::Values values;
      start_product<T, Stream::kKeys>(values, columns_of(grad_scores, piece_row() / kWarpgroupRows * kWarpgroupRows),
                                      stream_.keys[key_stage].channels(channel));
      if (piece == 0) start_others();
      const int strip = strip_of_sums(number);
      piece == 0 ? finish_products<kOthers>(values) : finish_products<0>(values);
      if (piece + 1 == kPieces) stream_.grad_score_ring.release(number);
      if (!V::kGathers && params_.plan.query_gradient == QueryGradient::kOwned) {
        add_as_owner(work, stream_.step(number), warp_sums<V::kHeadDim>(params_, strip, channel), channel, values);
      } else if (!V::kGathers || strip >= 0) {
        add_atomically(strip, channel, values);
      }
    }
  }

  /// Sends what the last `add` has left in the scratch space on its way.
  HEDDLE_DEVICE void flush() {
    fence_for_async_readers();
    send_staged_sums();
  }

 private:
  using T = typename V::Element;
  using Stream = typename Storage::Stream;
  using Step = typename Stream::Step;
  static constexpr int kQueries = Stream::kQueries;

  // A step's dQ is cut into pieces of 64 queries by 64 channels: one for each warpgroup, or two at the widest heads.
  static constexpr int kPieces = Storage::kSplitsChannels ? 2 : 1;
  [[nodiscard]] HEDDLE_DEVICE int piece_row() const {
    return (kQueries > kWarpgroupRows ? warp_ : warp_ % kWarpgroupWarps) * kStrip;
  }
  [[nodiscard]] HEDDLE_DEVICE int piece_channel(int piece) const {
    return kQueries > kWarpgroupRows ? 0 : (warpgroup_ * (V::kHeadDim / 2)) + (piece * kPanelColumns);
  }

  /// Where the warp's queries of a step have their sums, or -1 if the layout hides them.
  HEDDLE_DEVICE int strip_of_sums(uint32_t number) const {
    const int first = stream_.step(number).first_strip;
    if constexpr (!V::kGathers) return first + (piece_row() / kStrip);
    const Strip strip = stream_.strips(number)[piece_row() / kStrip];
    return strip.seen_by() != 0 ? first + (strip.position() / kStrip) : -1;
  }

  /// An owner carries the sums in space of its own, which is small enough to stay in the cache.
  HEDDLE_DEVICE void add_as_owner(const Work& work, const Step& step, WarpSums& carried, int channel,
                                  WarpSums::Values& values) {
    if (work.start > 0) carried.add_to(values);
    if (work.start + Stream::kKeys < work.sequence.key_rows) return carried.write(values);
    values.scale(params_.scores.scale);
    store_query_rows<V>(values, storage_.scratch[warp_].staging, params_.grad_query, work.sequence, step.head,
                        step.query + piece_row(), channel);
  }

  HEDDLE_DEVICE void add_atomically(int strip, int channel, const WarpSums::Values& values) {
    if constexpr (Storage::kStagesSums) {
      wait_for_sending();
      __syncwarp();
      storage_.scratch[warp_].sums.write(values);
      staged_strip_ = strip;
    } else {
      warp_sums<V::kHeadDim>(params_, strip, channel).add_atomically(values);
    }
  }

  /// After a fence.
  HEDDLE_DEVICE void send_staged_sums() {
    if (!Storage::kStagesSums || staged_strip_ < 0) return;
    const int channels = smaller(V::kUsedChannels - piece_channel(0), kPanelColumns);
    WarpSums& sums = warp_sums<V::kHeadDim>(params_, staged_strip_, piece_channel(0));
    __syncwarp();
    if (elect_one()) start_adding(&sums, &storage_.scratch[warp_].sums, channels * kStrip * sizeof(float));
    staged_strip_ = -1;
  }

  const BackwardParams& params_;
  Storage& storage_;
  Stream& stream_;
  int warp_;
  int warpgroup_;
  int staged_strip_ = -1;  ///< whose sums wait in the scratch space
};

}  // namespace heddle::cuda::attention
