#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/mlp/mlp.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/mlp/launch.h>

namespace heddle::backends {

void Mlp::activate_cuda(const Call& call, const at::Tensor& hidden, const at::Tensor& activated,
                        const at::Tensor& grad_activated, const at::Tensor& grad_hidden, const at::Tensor& grad_bias) {
  const LaunchScope scope(hidden);
  const int64_t rows = hidden.numel() / hidden.size(-1);
  at::Tensor parts;
  if (grad_bias.defined())
    parts = hidden.new_empty({cuda::ceil_div(rows, cuda::mlp::kSummedRows), hidden.size(-1)}, at::kFloat);
  cuda::mlp::activate({.type = element_type(hidden),
                       .function = static_cast<cuda::mlp::Function>(call.function),
                       .is_gated = call.is_gated,
                       .rows = rows,
                       .width = call.contract.in_features().expect_int(),
                       .input = address_of(hidden),
                       .output = address_of(activated),
                       .grad_output = address_of(grad_activated),
                       .grad_input = address_of(grad_hidden),
                       .partial_sums = address_of<float>(parts)},
                      scope.stream());
  if (parts.defined()) gemm::sum_rows(parts, grad_bias);
}

}  // namespace heddle::backends
