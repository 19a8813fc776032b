// Launches the dQ kernel.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/sm80/query_gradient.cuh>

namespace heddle::cuda::attention::sm80 {

void query_gradient(const BackwardParams& params, cudaStream_t stream) {
  with_variant</*kHasPlain=*/false>(params, [&]<typename V>() {
    using Block = QueryGradientBlock<V>;
    const auto kernel = with_expressions<Block>(params, query_gradient_kernel<Block>, "sm80/query_gradient.cuh",
                                                "sm80::query_gradient_kernel");
    const Schedule schedule = Block::Walk::schedule(params, kBlocksPerSm);
    launch("attention's dQ kernel", kernel, {schedule.size(), Block::kThreads, sizeof(Block)}, stream, params,
           schedule);
  });
}

}  // namespace heddle::cuda::attention::sm80
