// Launches the main backward kernel.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/hopper/backward/main_backward.cuh>
#include <heddle/cuda/attention/hopper/pipeline/persistent.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {
namespace {

template <typename Config>
void launch_main_backward(const BackwardParams& params, cudaStream_t stream) {
  const auto kernel = with_expressions<Config>(params, main_backward_kernel<Config>,
                                               "hopper/backward/main_backward.cuh", "main_backward_kernel");
  const BackwardArguments arguments = QueryStream<Config>::arguments(params);
  arguments.preprocess.launch_first_heads(params, stream);
  launch_persistent<BackwardStorage<Config>>("attention's main backward kernel", kernel, WarpRoles<2>::kThreads,
                                             arguments, stream);
}

}  // namespace

void main_backward(const BackwardParams& params, cudaStream_t stream) {
  const auto run = [&]<typename V>() {
    if constexpr (V::kGathers && V::kHeadDim <= 128) {
      if (params.plan.query_gradient == QueryGradient::kSeparate) {
        return launch_main_backward<BackwardConfig<V, true>>(params, stream);
      }
    }
    if constexpr (has_fused_backward(V::kHeadDim, V::kChannelsFirst)) {
      launch_main_backward<BackwardConfig<V, false>>(params, stream);
    }
  };
  params.plan.head_dim == kLatentHeadDim ? with_latent_variant(params, run) : with_variant(params, run);
}

}  // namespace heddle::cuda::attention
