// Launches the forward kernel.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/sm80/forward.cuh>

namespace heddle::cuda::attention::sm80 {

void forward(const ForwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    using Block = ForwardBlock<V>;
    const auto kernel = with_expressions<Block>(params, attention_forward_kernel<Block>, "sm80/forward.cuh",
                                                "sm80::attention_forward_kernel");
    const Schedule schedule = Block::Walk::schedule(params, kBlocksPerSm);
    launch("attention's forward kernel", kernel, {schedule.size(), Block::kThreads, sizeof(Block)}, stream, params,
           schedule);
  });
}

}  // namespace heddle::cuda::attention::sm80
