#pragma once

// The main backward kernel with mma.sync, after FlashAttention-2 (Dao, 2023). A block holds a tile of keys and
// values, and streams queries. As on Hopper, scores are computed transposed, and only dS goes through shared memory,
// for dQ.

#include <heddle/cuda/attention/sm80/dq_accumulator.cuh>
#include <heddle/cuda/attention/sm80/steps.cuh>

namespace heddle::cuda::attention::sm80 {

template <typename V>
struct BackwardBlock {
  using T = typename V::Element;
  /// Registers hold dK and dV of 16 keys by 128 channels. At the widest heads, two blocks each take half of the
  /// channels.
  static constexpr int kChannels = smaller(V::kHeadDim, 128);
  static constexpr int kChannelParts = V::kHeadDim / kChannels;
  static constexpr int kStrips = V::kIsPlain ? 128 / kChannels : 1;
  static constexpr int kWarps = kTokenBytes<V> > 512 ? 2 : 4;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kKeys = kWarps * kStrips * kStrip;
  static constexpr int kQueries = kTokenBytes<V> >= 512 ? 16 : (V::kIsPlain ? 64 / kStrips : 32);
  /// The largest tokens leave no room for dS.
  static constexpr bool kHasQueryGradient = kTokenBytes<V> <= 512;
  using Walk = QueryWalk<kKeys, kQueries, V::kGathers>;
  using Queries = StepTokens<kQueries, V::kGathers>;
  using Accumulator = Fragment<kChannels>[kStrips];

  struct Step {
    int head;
    Queries tokens;
    TileFlags flags;
  };

  // Registers are scarce here, so only the tiles that are loaded at each step are swizzled, and only for wide rows.
  using QueryTile = Tile<T, kQueries, V::kHeadDim, sizeof(T) == 2 && V::kHeadDim >= 128>;

  QueryTile queries;
  QueryTile grad_outputs;
  Tile<T, kKeys, V::kHeadDim, false> keys;
  Tile<T, kKeys, V::kHeadDim, false> values;
  Tile<T, kHasQueryGradient ? kKeys : 1, kQueries, false> grad_scores;
  alignas(16) LseDelta lse_delta[kQueries / kStrip];
  Strip strips[kQueries / kStrip];
  alignas(16) WorkTile work;  ///< The alignment keeps wide reads of it off the strips.

  /// A step's part of dQ is computed while the next step's queries arrive.
  HEDDLE_DEVICE void mainloop(const BackwardParams& params, Accumulator& grad_keys, Accumulator& grad_values) {
    const Walk order(params, work);
    const auto classify = [&](int index) { return order.classify(index); };
    TileWalk walk(order.candidates());
    const auto start_next = [&] {
      const auto [index, flags] = walk.take();
      const Step step{order.head(index), {params.layout.by_key, work, order.head(index), order.query(index)}, flags};
      load(params, step);
      return step;
    };

    if (!walk.has_next(classify)) return;
    keys.template load<kThreads>(visible_key_rows<T>(params.key, work.sequence, work.head, work.start));
    values.template load<kThreads>(visible_key_rows<T>(params.value, work.sequence, work.head, work.start));
    Step next = start_next();
    for (bool more = true; more;) {
      const Step step = next;
      wait_for_loads();
      differentiate(params, step, grad_keys, grad_values);
      __syncthreads();  // dS is written, and the step's tiles have been read.
      more = walk.has_next(classify);
      if (more) next = start_next();
      if constexpr (kHasQueryGradient) {
        if (params.plan.query_gradient == QueryGradient::kAtomic) add_query_gradient(params, step);
      }
    }
  }

  HEDDLE_DEVICE void load(const BackwardParams& params, const Step& step) {
    const auto rows_of = [&](const HeadsView& tensor) {
      return [&](int query) { return query_rows<T>(tensor, work.sequence, step.head, query); };
    };
    step.tokens.template load<kThreads>(queries, rows_of(params.query));
    step.tokens.template load<kThreads>(grad_outputs, rows_of(params.grad_output));
    step.tokens.publish(strips);
    constexpr int kChunks = sizeof(LseDelta) / sizeof(uint4);
    const int thread = fresh_thread_index();
    const int strip = thread / kChunks;
    const int query = step.tokens.token(strip * kStrip);
    if (strip >= kQueries / kStrip) return;
    const auto* source = reinterpret_cast<const uint4*>(lse_delta_of(params, work.sequence, step.head, query));
    load_chunk(reinterpret_cast<uint4*>(lse_delta) + thread, source + (thread % kChunks));
  }

  /// Runs the GEMMs for S and dP, the softmax's derivative, and the GEMMs for dV and dK.
  HEDDLE_DEVICE void differentiate(const BackwardParams& params, const Step& step, Accumulator& grad_keys,
                                   Accumulator& grad_values) {
    const WarpGemm<T> gemm(params.rounds_to_tf32);
    const int row = first_row();
    const auto place = [&](int strip) {
      return Place<true>{work.sequence, step.head, step.tokens.position(), work.start + row + (strip * kStrip),
                         step.flags,    strips};
    };
    const uint32_t hidden = hidden_strips<V, kQueries>(place(0)) & Queries::kAllStrips;
    Fragment<kQueries> scores[kStrips] = {};
    Fragment<kQueries> gradients[kStrips] = {};
    const LseDeltaByColumn<kQueries> step_lse_delta(lse_delta);
    gemm.accumulate_nt(scores, keys, row, queries, hidden);
    gemm.accumulate_nt(gradients, values, row, grad_outputs, hidden);
    OperandA<T, kQueries> probabilities[kStrips];
    OperandA<T, kQueries> grad_score_operands[kStrips];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (hidden != Queries::kAllStrips) {
        const auto draws = draw_if_dropping<V, kQueries>(params, place(strip));
        differentiate_scores<V>(
            scores[strip], gradients[strip], params, place(strip), step_lse_delta, draws, [] {},
            /*sums_tables=*/first_channel() == 0);
        probabilities[strip] = as_operand_a<T>(scores[strip]);
        draws.drop(probabilities[strip]);
      }
      grad_score_operands[strip] = as_operand_a<T>(gradients[strip]);
      if constexpr (kHasQueryGradient) grad_scores.write(row + (strip * kStrip), gradients[strip]);
    }
    gemm.accumulate_nn(grad_values, probabilities, grad_outputs, first_channel(), hidden);
    gemm.accumulate_nn(grad_keys, grad_score_operands, queries, first_channel(), hidden);
  }

  HEDDLE_DEVICE void add_query_gradient(const BackwardParams& params, const Step& step) {
    // Each warp takes an equal piece.
    constexpr int kPieceStrips = kQueries == 64 ? 2 : 1;
    constexpr int kPiecesDown = kQueries / (kPieceStrips * kStrip);
    constexpr int kPieceWidth = kChannels * kPiecesDown / kWarps;
    const int row = warp_index() % kPiecesDown * kPieceStrips * kStrip;
    const int channel = first_channel() + (warp_index() / kPiecesDown * kPieceWidth);
    Fragment<kPieceWidth> parts[kPieceStrips] = {};
    WarpGemm<T>(params.rounds_to_tf32).accumulate_tn(parts, grad_scores, row, keys, channel);
#pragma unroll
    for (int strip = 0; strip < kPieceStrips; ++strip) {
      with_dq_accumulator(params, V::kHeadDim, work.sequence, step.head, step.tokens.token(row + (strip * kStrip)),
                          channel, parts[strip], [](float value, float& total) { atomicAdd(&total, value); });
    }
  }

  HEDDLE_DEVICE void epilogue(const BackwardParams& params, Accumulator& accumulator, float factor,
                              const HeadsView& tensor) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int key = work.start + first_row() + (strip * kStrip);
      accumulator[strip].scale(factor);
      if (params.plan.splits == 1) {
        values.store(first_row(), accumulator[strip],
                     key_rows<T>(tensor, work.sequence, work.head, key, first_channel()));
        continue;
      }
      const Rows<float> part = key_rows<float>(tensor, work.sequence, work.head, key, first_channel());
      store_pairs(accumulator[strip], part.corner + (work.split * params.key.batch * tensor.batch_stride), part.stride,
                  part.count, part.columns);
    }
  }

  HEDDLE_DEVICE static int first_row() { return warp_index() * kStrips * kStrip; }
  HEDDLE_DEVICE static int first_channel() { return block_index() % kChannelParts * kChannels; }
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    main_backward_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule) {
  auto& block = shared_storage<Block>();
  const Schedule::Item item = schedule.item(block_index() / Block::kChannelParts);
  const WorkTile& work = share(block.work, Block::Walk::work(params, item));
  if (work.start >= work.sequence.key_rows) return;
  typename Block::Accumulator grad_keys = {};
  typename Block::Accumulator grad_values = {};
  block.mainloop(params, grad_keys, grad_values);
  block.epilogue(params, grad_keys, params.scores.scale, params.grad_key);
  block.epilogue(params, grad_values, params.dropout.keep_scale, params.grad_value);
}

}  // namespace heddle::cuda::attention::sm80
