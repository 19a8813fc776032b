// Plans the backward pass, and launches its main kernel.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/sm80/main_backward.cuh>

namespace heddle::cuda::attention::sm80 {

BackwardPlan plan_backward(const ForwardParams& params, bool needs_query, bool needs_keys, bool deterministic) {
  const Geometry& geometry = params.geometry;
  BackwardPlan plan{.head_dim = params.padded_head_dim(), .lse_delta_floats = count_lse_delta_floats(geometry)};
  with_variant(params, [&]<typename V>() {
    using Block = BackwardBlock<V>;
    if (needs_query) {
      const bool adds = needs_keys && !deterministic && Block::kHasQueryGradient;
      plan.query_gradient = adds ? QueryGradient::kAtomic : QueryGradient::kSeparate;
      plan.accumulator_floats = adds ? int64_t{geometry.heads} * geometry.padded_rows() * V::kHeadDim : 0;
    }
    const int64_t items = int64_t{geometry.sequences} * params.key.heads * ceil_div(geometry.max_keys, Block::kKeys) *
                          Block::kChannelParts;
    plan.splits = choose_splits(items, ceil_div(geometry.max_queries, Block::kQueries), geometry.heads_per_key_head,
                                geometry.is_triangular(), kBlocksPerSm * sm_count());
  });
  return plan;
}

void main_backward(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    using Block = BackwardBlock<V>;
    const auto kernel = with_expressions<Block>(params, main_backward_kernel<Block>, "sm80/main_backward.cuh",
                                                "sm80::main_backward_kernel");
    const Schedule schedule = Block::Walk::schedule(params, kBlocksPerSm);
    const Grid grid{int64_t{schedule.size()} * Block::kChannelParts, Block::kThreads, sizeof(Block)};
    launch("attention's main backward kernel", kernel, grid, stream, params, schedule);
  });
}

}  // namespace heddle::cuda::attention::sm80
