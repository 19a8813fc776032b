#pragma once

// Attention's forward pass with mma.sync, after FlashAttention-2 (Dao, 2023). A block holds a tile of queries, and
// streams keys and values.

#include <heddle/cuda/attention/common/softmax.cuh>
#include <heddle/cuda/attention/sm80/steps.cuh>

namespace heddle::cuda::attention::sm80 {

template <typename V>
struct ForwardBlock {
  using T = typename V::Element;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  /// With one strip to a warp, reading keys and values from shared memory takes longer than multiplying them. Only the
  /// plain variant has the registers for two.
  static constexpr int kStrips = V::kIsPlain ? 2 : 1;
  static constexpr int kQueries = kWarps * kStrips * kStrip;
  static constexpr int kKeys = smaller(16384 / kTokenBytes<V>, V::kIsPlain ? 128 : 64);
  using Walk = KeyWalk<kQueries, kKeys, V::kGathers>;
  using Keys = StepTokens<kKeys, V::kGathers>;

  Tile<T, kKeys, V::kHeadDim> keys;
  Tile<T, kKeys, V::kHeadDim> values;
  Tile<T, kQueries, V::kHeadDim, /*kIsSwizzled=*/false> queries;
  Strip strips[kKeys / kStrip];
  alignas(16) WorkTile work;  ///< The alignment keeps wide reads of it off the strips.

  /// A step's values arrive during its Q K^T GEMM, and the next step's keys during its PV GEMM.
  HEDDLE_DEVICE void mainloop(const ForwardParams& params, Fragment<V::kHeadDim> (&outputs)[kStrips],
                              OnlineSoftmax (&softmax)[kStrips]) {
    const WarpGemm<T> gemm(params.rounds_to_tf32);
    const auto rows_of = [&](const HeadsView& tensor) {
      return [&](int key) { return visible_key_rows<T>(tensor, work.sequence, work.key_head, key); };
    };
    TileWalk walk(Walk::candidates(params, work));
    TileWalk::Step step{};
    const auto tokens = [&] { return Keys(params.layout.by_query, work, work.head, step.index * kKeys); };
    const auto start_next_keys = [&] {
      if (!walk.has_next([&](int tile) { return Walk::classify(params, work, tile * kKeys); })) return false;
      step = walk.take();
      const Keys next = tokens();
      next.template load<kThreads>(keys, rows_of(params.key));
      next.publish(strips);
      return true;
    };

    if (!start_next_keys()) return;
    queries.template load<kThreads>(query_rows<T>(params.query, work.sequence, work.head, work.start));
    for (bool more = true; more;) {
      wait_for_loads();
      tokens().template load<kThreads>(values, rows_of(params.value));
      const auto place = [&](int strip) {
        return Place<false>{work.sequence,      work.head,  work.start + first_row() + (strip * kStrip),
                            step.index * kKeys, step.flags, strips};
      };
      const uint32_t hidden = hidden_strips<V, kKeys>(place(0)) & Keys::kAllStrips;
      Fragment<kKeys> scores[kStrips] = {};
      OperandA<T, kKeys> probabilities[kStrips];
      gemm.accumulate_nt(scores, queries, first_row(), keys, hidden);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if (hidden == Keys::kAllStrips) break;
        const float scale = apply_rules<V>(scores[strip], params.scores, place(strip), [](auto...) {});
        if constexpr (sizeof(T) == 2) {
          probabilities[strip] = softmax[strip].template exponentiate<T>(scores[strip], scale, hidden, outputs[strip]);
        } else {
          // The backward pass of float32 counts on an exact running maximum.
          softmax[strip].exponentiate_with_new_max(scores[strip], {scale, scale}, hidden);
          softmax[strip].rescale(outputs[strip]);
          probabilities[strip] = scores[strip];
        }
        draw_if_dropping<V, kKeys>(params, place(strip)).drop(probabilities[strip]);
      }
      wait_for_loads();
      more = start_next_keys();
      gemm.accumulate_nn(outputs, probabilities, values, 0, hidden);
    }
  }

  /// Returns this warp's first query row in the tile. Computed anew, it holds no register.
  HEDDLE_DEVICE static int first_row() { return fresh_thread_index() / kWarpSize * kStrips * kStrip; }

  HEDDLE_DEVICE void run(const ForwardParams& params) {
    Fragment<V::kHeadDim> outputs[kStrips] = {};
    OnlineSoftmax softmax[kStrips];
    mainloop(params, outputs, softmax);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int query = work.start + first_row() + (strip * kStrip);
      softmax[strip].finish(outputs[strip], params.sinks != nullptr ? params.sinks[work.head] : -kInfinity,
                            params.dropout.keep_scale);
      softmax[strip].template save<T>(params, work.sequence, work.head, query);
      queries.store(first_row(), outputs[strip], query_rows<T>(params.output, work.sequence, work.head, query));
    }
  }
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    attention_forward_kernel(const __grid_constant__ ForwardParams params, const Schedule schedule) {
  auto& block = shared_storage<Block>();
  const WorkTile& work = share(block.work, Block::Walk::work(params, schedule.item(block_index())));
  if (work.start < work.sequence.query_length) block.run(params);
}

}  // namespace heddle::cuda::attention::sm80
