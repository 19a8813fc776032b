#include <heddle/autograd/layers/steps.h>
#include <heddle/autograd/linear.h>
#include <heddle/autograd/support/autocast.h>

namespace heddle {

at::Tensor fused_linear(const at::Tensor& input, const LinearWeights& weights) {
  const autograd::Checks check("fused_linear");
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  return autograd::run_projection(checked_projection(check, "", autograd::autocast(input), weights)).output;
}

}  // namespace heddle
