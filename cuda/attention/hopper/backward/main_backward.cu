// This file launches the main backward kernel.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/hopper/backward/main_backward.cuh>
#include <heddle/cuda/attention/hopper/pipeline/persistent.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {

void main_backward(const BackwardParams& params, cudaStream_t stream) {
  const auto run = [&]<typename V>() {
    if constexpr (has_fused_backward(V::kHeadDim, V::kChannelsFirst)) {
      const auto kernel = with_expressions<V>(params, main_backward_kernel<V>, "hopper/backward/main_backward.cuh",
                                              "main_backward_kernel");
      const BackwardArguments arguments = BackwardStorage<V>::Stream::arguments(params);
      arguments.preprocess.launch_first_heads(params, stream);
      launch_persistent<BackwardStorage<V>>("attention's main backward kernel", kernel, WarpRoles<2>::kThreads,
                                            arguments, stream);
    }
  };
  params.plan.head_dim == kLatentHeadDim ? with_latent_variant(params, run) : with_variant(params, run);
}

}  // namespace heddle::cuda::attention
