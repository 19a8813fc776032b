// Launches the kernel for a float mask's gradient.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/hopper/backward/bias_gradient.cuh>
#include <heddle/cuda/attention/hopper/variants.cuh>

namespace heddle::cuda::attention {

void bias_gradient(const BackwardParams& params, cudaStream_t stream) {
  with_general_variant<64, kChannelsAtOnce>(params, [&]<typename V>() {
    const auto kernel = with_expressions<V>(params, bias_gradient_kernel<V>, "hopper/backward/bias_gradient.cuh",
                                            "bias_gradient_kernel");
    using OperandTile = typename BiasOperands<V>::OperandTile;
    const BiasArguments arguments{
        .query_map = OperandTile::map_of(params.query),
        .grad_output_map = OperandTile::map_of(params.grad_output),
        .key_map = OperandTile::map_of(params.key),
        .value_map = OperandTile::map_of(params.value),
        .params = params,
    };
    launch("attention's bias gradient", kernel, bias_tiles::grid(params, sizeof(typename BiasOperands<V>::Storage)),
           stream, arguments);
  });
}

}  // namespace heddle::cuda::attention
