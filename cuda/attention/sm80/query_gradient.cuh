#pragma once

// The kernel that computes dQ without atomics. As in the forward pass, a block holds a tile of queries and streams keys
// and values.

#include <heddle/cuda/attention/common/score_gradients.cuh>
#include <heddle/cuda/attention/sm80/steps.cuh>

namespace heddle::cuda::attention::sm80 {

template <typename V>
struct QueryGradientBlock {
  using T = typename V::Element;
  static constexpr int kQueries = smaller(32768 / kTokenBytes<V>, 64);
  static constexpr int kKeys = kTokenBytes<V> >= 512 ? 16 : 32;
  static constexpr int kThreads = kQueries / kStrip * kWarpSize;
  using Walk = KeyWalk<kQueries, kKeys, V::kGathers>;
  using Keys = StepTokens<kKeys, V::kGathers>;

  Tile<T, kQueries, V::kHeadDim> queries;
  Tile<T, kQueries, V::kHeadDim> grad_outputs;
  Tile<T, kKeys, V::kHeadDim> keys;
  Tile<T, kKeys, V::kHeadDim> values;
  Strip strips[kKeys / kStrip];
  WorkTile work;

  HEDDLE_DEVICE void run(const BackwardParams& params) {
    const WarpGemm<T> gemm(params.rounds_to_tf32);
    const Sequence& sequence = work.sequence;
    const int row = warp_index() * kStrip;
    const LseDeltaByRow lse_delta(*lse_delta_of(params, sequence, work.head, work.start + row));
    queries.template load<kThreads>(query_rows<T>(params.query, sequence, work.head, work.start));
    grad_outputs.template load<kThreads>(query_rows<T>(params.grad_output, sequence, work.head, work.start));

    Fragment<V::kHeadDim> grad_queries[1] = {};
    TileWalk walk(Walk::candidates(params, work));
    while (walk.has_next([&](int tile) { return Walk::classify(params, work, tile * kKeys); })) {
      const TileWalk::Step step = walk.take();
      const Keys tokens(params.layout.by_query, work, work.head, step.index * kKeys);
      __syncthreads();  // The last step's tiles have been read.
      tokens.template load<kThreads>(
          keys, [&](int key) { return visible_key_rows<T>(params.key, sequence, work.key_head, key); });
      tokens.template load<kThreads>(
          values, [&](int key) { return visible_key_rows<T>(params.value, sequence, work.key_head, key); });
      tokens.publish(strips);
      wait_for_loads();

      const Place<false> place{sequence, work.head, work.start + row, tokens.position(), step.flags, strips};
      if ((hidden_strips<V, kKeys>(place) & Keys::kAllStrips) == Keys::kAllStrips) continue;
      Fragment<kKeys> scores[1] = {};
      Fragment<kKeys> gradients[1] = {};
      gemm.accumulate_nt(scores, queries, row, keys);
      gemm.accumulate_nt(gradients, grad_outputs, row, values);
      differentiate_scores<V>(scores[0], gradients[0], params, place, lse_delta,
                              draw_if_dropping<V, kKeys>(params, place), [] {});
      const OperandA<T, kKeys> grad_scores[1] = {as_operand_a<T>(gradients[0])};
      gemm.accumulate_nn(grad_queries, grad_scores, keys, 0);
    }
    wait_for_loads();  // If there was no step, the queries are still on their way.
    grad_queries[0].scale(params.scores.scale);
    queries.store(row, grad_queries[0], query_rows<T>(params.grad_query, sequence, work.head, work.start + row));
  }
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerSm)
    query_gradient_kernel(const __grid_constant__ BackwardParams params, const Schedule schedule) {
  auto& block = shared_storage<Block>();
  const WorkTile& work = share(block.work, Block::Walk::work(params, schedule.item(block_index())));
  if (work.start < work.sequence.query_length) block.run(params);
}

}  // namespace heddle::cuda::attention::sm80
