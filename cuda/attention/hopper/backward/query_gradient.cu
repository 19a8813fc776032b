// Launches the dQ kernel.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/hopper/backward/query_gradient.cuh>
#include <heddle/cuda/attention/hopper/pipeline/persistent.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {

void query_gradient(const BackwardParams& params, cudaStream_t stream) {
  with_variant(params, [&]<typename V>() {
    if constexpr (has_fused_backward(V::kHeadDim, V::kChannelsFirst)) {
      using Config = QueryGradientConfig<V>;
      const auto kernel = with_expressions<Config>(params, query_gradient_kernel<Config>,
                                                   "hopper/backward/query_gradient.cuh", "query_gradient_kernel");
      QueryGradientArguments<Config> arguments(params);
      arguments.query_maps[1] = KeyStream<Config>::QueryTile::map_of(params.grad_output);
      constexpr const char* kName = "attention's dQ kernel";
      const auto zero_counter = [&] {
        check(cudaMemsetAsync(params.work_counter, 0, sizeof(uint32_t), stream), kName);
      };
      zero_counter();
      launch_persistent<KeyStream<Config>>(kName, kernel, WarpRoles<2>::kThreads, arguments, stream);
      if (params.geometry.is_packed()) zero_counter();  // Otherwise the last claim has done that.
    }
  });
}

}  // namespace heddle::cuda::attention
