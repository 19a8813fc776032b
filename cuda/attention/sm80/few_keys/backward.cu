// The backward pass for few keys is one kernel, whose dQ, dK and dV are deterministic. A warp that holds whole rows
// sums their delta itself, so the output is not read, and no backward preprocess comes first.

#include <heddle/cuda/attention/common/bias_accumulator.cuh>
#include <heddle/cuda/attention/common/bias_gradient.cuh>
#include <heddle/cuda/attention/sm80/few_keys/scores.cuh>
#include <heddle/cuda/runtime/launch.cuh>

namespace heddle::cuda::attention::sm80::few_keys {
namespace {

/// Returns whether each block can keep to one tile of the bias, and so sum its gradient in registers.
HEDDLE_HOST_DEVICE bool sums_bias_gradient(const ForwardParams& params) {
  const Geometry& geometry = params.geometry;
  return larger(geometry.max_queries, geometry.max_keys) <= bias_tiles::kSide && geometry.heads_per_key_head == 1 &&
         params.scores.bias.heads == geometry.heads;
}

template <typename V>
struct BackwardBlock {
  using T = typename V::Element;
  static constexpr int kBlocks = V::kKeys == 64 && V::kHeadDim == 32 ? 3 : 2;
  /// Storing a partial dK and dV, and adding it later, costs this many steps.
  static constexpr int kStepsPerPart = 2;
  static constexpr bool kCanSumBias = V::kKeys == bias_tiles::kSide;

  /// Two warps accumulate dV and two dK. Each has a piece: half of the channels or, at narrow heads, half of the keys
  /// if their strips divide evenly.
  enum Side : uint8_t { kOfValues, kOfKeys };
  static constexpr int kPieceWidth = V::kKeys % (2 * kStrip) == 0 ? 32 : V::kHeadDim / 2;
  static constexpr int kPieceStrips = V::kKeys / kStrip * (V::kHeadDim / kPieceWidth) / 2;
  using Piece = Fragment<kPieceWidth>[kPieceStrips];

  /// P and dO for the dV GEMM, or dS and Q for the dK GEMM.
  struct GemmOperands {
    Tile<T, kQueries, V::kKeys, /*kIsSwizzled=*/false> scores;
    Tile<T, kQueries, V::kHeadDim> tokens[2];
  };

  struct OwnStep : Step<V> {
    T* grad_outputs;
    T* grad_queries;
    T* grad_targets[2];  ///< dV and dK, unless they are split
    int64_t statistics;  ///< the offset of its first row in `row_max` and `row_log_sum`
    Range parts;

    HEDDLE_DEVICE OwnStep(const BackwardParams& params, const Partition& partition, Partition::Position position)
        : Step<V>(params, partition, position),
          grad_outputs(this->first_query_in(params.grad_output)),
          grad_queries(this->first_query_in(params.grad_query)),
          grad_targets{this->first_key_in(params.grad_value), this->first_key_in(params.grad_key)},
          statistics(
              params.row_max.offset(this->sequence.batch, this->head, this->sequence.query_offset + this->query)),
          parts(partition.parts_of(block_index(), position.batch_head)) {}
  };

  GemmOperands operands[2];
  Tile<T, V::kKeys, V::kHeadDim> keys;
  Tile<T, V::kKeys, V::kHeadDim> values;
  Tile<T, kQueries, V::kHeadDim> staging;
  float statistics[2][2][kQueries];  ///< in each buffer, the rows' maxima and the logarithms of their sums
  Steps<OwnStep> steps;

  /// In the mainloop, warps take a strip of queries each for dQ, and then a piece each of dV and dK.
  HEDDLE_DEVICE void run(const BackwardParams& params, const Partition& partition) {
    Piece piece = {};
    Fragment<bias_tiles::kSide> grad_bias{};
    const bool sums_bias = kCanSumBias && params.grad_bias.data != nullptr && sums_bias_gradient(params);
    const auto load_first = [&] {
      load_queries(params, 0);
      load_keys(params, 0);
    };
    steps.for_each(params, partition, load_first, [&](const StepState& state) {
      if (state.has_next) load_queries(params, state.number + 1);
      if (first_row() < state.queries) {
        with_width<V>(state, [&]<int kWidth>() {
          const Fragment<kWidth> grad_scores = differentiate<kWidth>(params, state);
          if (sums_bias) grad_bias.for_each([&](float& sum, auto... place) { sum += grad_scores.at(place...); });
          if (params.bias_accumulator != nullptr) {
            const Place<false> place = steps[state.number].place();
            FewKeysBiasAccumulator(params, place.head).add(grad_scores, place);
          }
          store_grad_queries(params, state, grad_scores);
        });
      }
      __syncthreads();  // P and dS are written, and the keys have been read.
      const bool ends_head = (state.flags & kLast) != 0;
      if (ends_head && state.has_next) load_keys(params, state.number + 1);
      if (params.grad_key.data == nullptr) return;
      if (first_key() < state.keys) add_to_piece(piece, state);
      if (ends_head) store_piece(params, steps[state.number], piece);
    });
    if constexpr (kCanSumBias) {
      const int heads = params.geometry.heads;
      if (sums_bias) bias_tiles::store_tile<T>(grad_bias, params, block_index() / heads, block_index() % heads, 0, 0);
    }
  }

  HEDDLE_DEVICE void load_queries(const BackwardParams& params, int number) {
    const OwnStep step = steps[number];
    const Rows<T> queries = step.queries_at(step.queries, params.query);
    operands[kOfKeys].tokens[number & 1].template load<kThreads>(queries);
    operands[kOfValues].tokens[number & 1].template load<kThreads>(
        step.queries_at(step.grad_outputs, params.grad_output));
    const int kind = fresh_thread_index() / kQueries;
    const int row = fresh_thread_index() % kQueries;
    const auto* source = static_cast<const float*>(kind == 0 ? params.row_max.data : params.row_log_sum.data);
    if (row < queries.count) {
      load_word(&statistics[number & 1][kind][row], source + step.statistics + (row * params.row_max.row_stride));
    }
  }

  HEDDLE_DEVICE void load_keys(const BackwardParams& params, int number) {
    const OwnStep step = steps[number];
    keys.template load<kThreads>(step.visible_keys_at(step.keys, params.key));
    values.template load<kThreads>(step.visible_keys_at(step.values, params.value));
  }

  /// Returns dS of the warp's queries, and leaves their P in shared memory.
  template <int kWidth>
  HEDDLE_DEVICE Fragment<kWidth> differentiate(const BackwardParams& params, const StepState& state) {
    const OwnStep& step = steps[state.number];
    const int row = first_row();
    const LseDeltaByRow lse_delta([&](int own_row) {
      const auto& [maxima, log_sums] = statistics[state.buffer()];
      const Normalizer normalizer = Normalizer::of<T>(maxima[row + own_row], log_sums[row + own_row]);
      return row + own_row < state.queries ? normalizer : Normalizer();
    });
    const bool any_shift = lse_delta.any_shift();
    Fragment<kWidth> scores[1] = {};
    const float scale = score(scores, operands[kOfKeys].tokens[state.buffer()], keys, params.scores, step, state);
    recover_probabilities(scores[0], lse_delta, any_shift, scale);

    Fragment<kWidth> gradients[1] = {};
    WarpGemm<T>().accumulate_nt(gradients, operands[kOfValues].tokens[state.buffer()], row,
                                values.template rows_from<kWidth>(0));
    params.dropout.seed == nullptr ? drop<false>(params, step, scores[0], gradients[0])
                                   : drop<true>(params, step, scores[0], gradients[0]);
    return through_softmax(params, step, scores[0], gradients[0]);
  }

  /// Writes P under dropout to shared memory, and takes dP back through it.
  template <bool kDropout, int kWidth>
  HEDDLE_DEVICE void drop(const BackwardParams& params, const OwnStep& step, const Fragment<kWidth>& probabilities,
                          Fragment<kWidth>& gradients) {
    // The longest rows leave no registers for all of their random bits.
    constexpr int kPart = kWidth > 128 ? kStrip : kWidth;
    gradients.template for_each_part<kPart>([&](Fragment<kPart>& part, int number) {
      const dropout::Draws<kDropout, kPart, false> draws(
          step.dropout, params.dropout.threshold, step.place().row(),
          [&](int strip) { return (number * kPart) + (strip * kStrip); });
      PackedFragment<kPart> kept = pack<T, kPart>(probabilities, number * kPart);
      draws.drop(kept);
      operands[kOfValues].scores.write(first_row(), kept, number * kPart);
      part.for_each([&](float& gradient, int group, int half, int odd) {
        const float2 factor = draws.factors(group, half, params.dropout.keep_scale);
        gradient *= odd == 1 ? factor.y : factor.x;
      });
    });
  }

  /// Returns dS = P (dP - delta), where delta is the row's sum of P dP, less the gradient of its LSE.
  template <typename Scores>
  HEDDLE_DEVICE static Scores through_softmax(const BackwardParams& params, const OwnStep& step,
                                              const Scores& probabilities, Scores gradients) {
    float deltas[2] = {0, 0};
    gradients.for_each([&](float gradient, int group, int half, int odd) {
      deltas[half] += gradient * probabilities.at(group, half, odd);
    });
    for (float& delta : deltas) delta = sum_over_lanes(delta, 4);
    if (params.grad_lse.data != nullptr) {
      const Rows<float> all = step.queries_at(step.template first_query_in<float>(params.grad_lse), params.grad_lse);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Rows<float> own = all.from(first_row() + Lane().row(half));
        if (own.count > 0) deltas[half] -= *own.corner;
      }
    }
    gradients.for_each([&](float& gradient, int group, int half, int odd) {
      gradient = probabilities.at(group, half, odd) * (gradient - deltas[half]);
    });
    return gradients;
  }

  /// Computes and stores the warp's rows of dQ, and leaves their dS in shared memory.
  template <int kWidth>
  HEDDLE_DEVICE void store_grad_queries(const BackwardParams& params, const StepState& state,
                                        const Fragment<kWidth>& grad_scores) {
    const OwnStep& step = steps[state.number];
    const int row = first_row();
    const PackedFragment<kWidth> packed[1] = {pack<T>(grad_scores)};
    operands[kOfKeys].scores.write(row, packed[0]);
    if (params.grad_query.data == nullptr) return;
    Fragment<V::kHeadDim> accumulator[1] = {};
    WarpGemm<T>().accumulate_nn(accumulator, packed, keys.template rows_from<kWidth>(0), 0);
    accumulator[0].scale(params.scores.scale);
    staging.store(row, accumulator[0], step.queries_at(step.grad_queries, params.grad_query).from(row));
  }

  HEDDLE_DEVICE void add_to_piece(Piece& piece, const StepState& state) {
    const GemmOperands& own = operands[side()];
    const uint32_t empty_strips = ~0U << ceil_div(clamped(state.queries, 0, kQueries), kStrip);
    WarpGemm<T>().accumulate_tn(piece, own.scores, first_key(), own.tokens[state.buffer()], first_channel(),
                                empty_strips);
  }

  /// Stores the warp's piece of dV or dK, and zeroes its accumulator.
  HEDDLE_DEVICE void store_piece(const BackwardParams& params, const OwnStep& step, Piece& piece) {
    const HeadsView& tensor = side() == kOfKeys ? params.grad_key : params.grad_value;
    const auto store_strips = [&](auto* first, auto store_strip) {
      const auto rows = step.keys_at(first, tensor).from(first_key(), first_channel());
#pragma unroll
      for (int strip = 0; strip < kPieceStrips; ++strip) {
        piece[strip].scale(side() == kOfKeys ? params.scores.scale : params.dropout.keep_scale);
        store_strip(piece[strip], rows.from(strip * kStrip));
        piece[strip] = {};
      }
    };
    if (params.plan.splits == 1) {
      return store_strips(step.grad_targets[side()], [&](const auto& accumulator, const Rows<T>& rows) {
        staging.store(first_row(), accumulator, rows);
      });
    }
#pragma unroll 1
    for (int part = step.parts.begin; part < step.parts.end; ++part) {
      store_strips(step.template first_key_in<float>(tensor) + (part * params.key.batch * tensor.batch_stride),
                   [](const auto& accumulator, const Rows<float>& rows) {
                     store_pairs(accumulator, rows.corner, rows.stride, rows.count, rows.columns);
                   });
    }
  }

  // Which gradient the warp's piece belongs to, and where in it the piece lies.
  HEDDLE_DEVICE static Side side() { return fresh_thread_index() < kThreads / 2 ? kOfValues : kOfKeys; }
  HEDDLE_DEVICE static int half_of_side() { return fresh_thread_index() / kWarpSize % 2; }
  HEDDLE_DEVICE static int first_key() { return V::kHeadDim == kPieceWidth ? half_of_side() * V::kKeys / 2 : 0; }
  HEDDLE_DEVICE static int first_channel() { return V::kHeadDim == kPieceWidth ? 0 : half_of_side() * kPieceWidth; }
};

template <typename Block>
__global__ void __launch_bounds__(kThreads, Block::kBlocks)
    few_keys_backward_kernel(const __grid_constant__ BackwardParams params, const Partition partition) {
  shared_storage<Block>().run(params, partition);
}

}  // namespace

BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool /*needs_keys*/, bool deterministic) {
  BackwardPlan plan{.query_gradient = needs_query ? QueryGradient::kOwned : QueryGradient::kNone};
  with_shape(params, [&]<typename V>() {
    const Partition partition = partition_for<BackwardBlock<V>>(params.geometry);
    plan.splits = partition.parts();
    if (sums_bias_gradient(params)) {
      plan.bias_tiles = partition.blocks;
    } else if (params.scores.bias.data != nullptr) {
      if (!deterministic) plan_bias_accumulator(params, plan);
      plan.lse_delta_floats = count_lse_delta_floats(params.geometry);
    }
  });
  return plan;
}

void backward(const BackwardParams& params, cudaStream_t stream) {
  const bool needs_bias = params.grad_bias.data != nullptr;
  const bool sums_bias = needs_bias && sums_bias_gradient(params);
  with_shape(params, [&]<typename V>() {
    using Block = BackwardBlock<V>;
    Partition partition = partition_for<Block>(params.geometry);
    // Each tile of the bias's gradient gets a block. Heads of one step are never split, so each block keeps to its
    // head.
    if (sums_bias) partition.blocks = params.grad_bias.batch * params.grad_bias.heads;
    launch("attention's backward kernel for few keys", few_keys_backward_kernel<Block>,
           {partition.blocks, kThreads, sizeof(Block)}, stream, params, partition);
  });
  if (params.bias_accumulator != nullptr) return convert_bias_accumulator<FewKeysBiasAccumulator>(params, stream);
  if (needs_bias && !sums_bias) {
    backward_preprocess(params, params.geometry.batch_heads(), /*counters=*/0, stream);
    bias_gradient(params, stream);
  }
}

}  // namespace heddle::cuda::attention::sm80::few_keys
