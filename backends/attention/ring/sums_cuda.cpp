#include <heddle/backends/attention/ring/sums.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/attention/ring/launch.h>

namespace heddle::backends::ring {

void accumulate_cuda(const at::Tensor& sum, const at::Tensor& part, const at::Tensor& sum_weights,
                     const at::Tensor& part_weights) {
  const auto column = [](const at::Tensor& weights) {
    return heads_view(weights.defined() ? weights.unsqueeze(3) : weights);
  };
  cuda::attention::accumulate(
      {element_type(part), heads_view(sum), heads_view(part), column(sum_weights), column(part_weights)},
      LaunchScope(sum).stream());
}

}  // namespace heddle::backends::ring
