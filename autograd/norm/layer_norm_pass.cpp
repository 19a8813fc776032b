#include <ATen/core/LegacyTypeDispatch.h>
#include <heddle/autograd/norm/layer_norm_pass.h>
#include <heddle/autograd/support/inner_operator.h>

namespace heddle::autograd {
namespace {

namespace layer_norm = backends::layer_norm;

void layer_norm_forward_kernel(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                               double epsilon, const at::Tensor& stats, const at::Tensor& output,
                               const MaybeTensor& narrow_output) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  layer_norm::forward({input.contiguous(), weight, stats}, bias, epsilon, {output, plain(narrow_output)});
}

const InnerOperator<layer_norm_forward_kernel> kLayerNormForward(
    "_layer_norm_forward(Tensor input, Tensor weight, Tensor bias, float epsilon, Tensor(a!) stats, Tensor(b!) output, "
    "Tensor(c!)? narrow_output) -> ()");

void layer_norm_backward_kernel(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& stats,
                                const at::Tensor& grad_output, const MaybeTensor& grad_input,
                                const MaybeTensor& grad_parameters) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  layer_norm::backward({input.contiguous(), weight, stats}, grad_output, {plain(grad_input), plain(grad_parameters)});
}

const InnerOperator<layer_norm_backward_kernel> kLayerNormBackward(
    "_layer_norm_backward(Tensor input, Tensor weight, Tensor stats, Tensor grad_output, Tensor(a!)? grad_input, "
    "Tensor(b!)? grad_parameters) -> ()");

}  // namespace

void layer_norm_forward(const layer_norm::Call& call, const at::Tensor& bias, double epsilon,
                        const layer_norm::Result& result) {
  kLayerNormForward(call.input, call.weight, bias, epsilon, call.stats, result.output, maybe(result.narrow_output));
}

void layer_norm_backward(const layer_norm::Call& call, const at::Tensor& grad_output,
                         const layer_norm::Gradients& gradients) {
  kLayerNormBackward(call.input, call.weight, call.stats, grad_output, maybe(gradients.input),
                     maybe(gradients.parameters));
}

}  // namespace heddle::autograd
