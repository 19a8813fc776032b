#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/linear.h>
#include <heddle/autograd/support/autocast.h>

namespace heddle {

at::Tensor fused_linear(const at::Tensor& input, const LinearWeights& weights) {
  const autograd::Checks check("fused_linear");
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  const at::Tensor cast = autograd::autocast(input);
  return autograd::run_linear(cast, checked_linear(check, "", cast, weights));
}

}  // namespace heddle
