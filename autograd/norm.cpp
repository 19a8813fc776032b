#include <heddle/autograd/norm.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/norm/layer_norm.h>

namespace heddle {
namespace {

const autograd::FusedOperation<backends::LayerNorm> kLayerNorm("_layer_norm_forward", "_layer_norm_backward");

TORCH_LIBRARY_FRAGMENT(heddle, library) {
  library.def("fused_layer_norm(Tensor input, Tensor weight, Tensor bias, float eps=1e-05) -> Tensor",
              fused_layer_norm);
}

}  // namespace

at::Tensor fused_layer_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, double eps) {
  const autograd::Checks check("fused_layer_norm");
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  check.float_vector("weight", weight, input.sym_size(-1), "input", input);
  check.float_vector("bias", bias, input.sym_size(-1), "input", input);
  check.epsilon("eps", eps);
  return kLayerNorm({{input, weight, bias}, {eps}}).output;
}

}  // namespace heddle
