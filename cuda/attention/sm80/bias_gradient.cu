// Launches the kernel for a float mask's gradient.

#include <heddle/cuda/attention/expressions/compiled.cuh>
#include <heddle/cuda/attention/sm80/bias_gradient.cuh>

namespace heddle::cuda::attention::sm80 {

void bias_gradient(const BackwardParams& params, cudaStream_t stream) {
  with_float_type(params.type, [&]<typename T>() {
    const auto kernel =
        with_expressions<T>(params, bias_gradient_kernel<T>, "sm80/bias_gradient.cuh", "sm80::bias_gradient_kernel");
    launch("attention's bias gradient", kernel, bias_tiles::grid(params, sizeof(typename BiasOperands<T>::Storage)),
           stream, params);
  });
}

}  // namespace heddle::cuda::attention::sm80
