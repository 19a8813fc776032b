#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/gemm/partial_sums.h>
#include <heddle/backends/mlp/activation.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/core/support/tensors.h>
#include <heddle/cuda/mlp/launch.h>

namespace heddle::backends::mlp {
namespace {

cuda::mlp::Params activation_params(const Settings& settings, const at::Tensor& hidden, const Activated& activated) {
  return {.type = element_type(hidden),
          .function = static_cast<cuda::mlp::Function>(settings.function),
          .is_gated = settings.is_gated,
          .rows = hidden.numel() / hidden.size(-1),
          .width = hidden.size(-1) / (settings.is_gated ? 2 : 1),
          .input = address_of(hidden),
          .output = address_of(activated.floats)};
}

cuda::mlp::Float8Activation addresses_of(const gemm::Float8Matrix& activated) {
  return {address_of(activated.values), address_of<float>(activated.scales)};
}

}  // namespace

void activate_cuda(const Settings& settings, const at::Tensor& hidden, const Activated& activated) {
  const LaunchScope scope(hidden);
  const cuda::mlp::Params params = activation_params(settings, hidden, activated);
  if (!activated.float8.values.defined()) return cuda::mlp::activate(params, scope.stream());
  cuda::mlp::activate_to_float8(params, addresses_of(activated.float8), scope.stream());
}

void activate_backward_cuda(const Settings& settings, const at::Tensor& hidden, const at::Tensor& grad_activated,
                            const Activated& activated, const HiddenGradient& gradient) {
  const LaunchScope scope(hidden);
  cuda::mlp::Params params = activation_params(settings, hidden, activated);
  params.grad_output = address_of(grad_activated);
  params.grad_input = address_of(gradient.floats);
  if (gradient.float8) {
    const gemm::Float8Launch launch(as_matrix(hidden), *gradient.float8,
                                    {.row_sum = settings.is_gated ? at::Tensor() : gradient.row_sum});
    cuda::mlp::activate_backward_to_float8(params, addresses_of(activated.float8), launch.copies, scope.stream());
    launch.sum_parts();
    if (settings.is_gated && gradient.row_sum.defined()) gemm::sum_rows(as_matrix(gradient.floats), gradient.row_sum);
    return;
  }
  const gemm::PartialSums row_sum(gradient.row_sum, cuda::ceil_div(params.rows, cuda::mlp::kSummedRows));
  params.partial_sums = row_sum.address();
  cuda::mlp::activate(params, scope.stream());
  row_sum.add_up();
}

}  // namespace heddle::backends::mlp
