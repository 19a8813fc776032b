#include <heddle/autograd/layers/residual.h>
#include <heddle/autograd/residual_norm.h>

namespace heddle {

at::Tensor Residual::sum() const {
  return autograd::run_sum(autograd::checked_sum(autograd::Checks("Residual::sum"), *this));
}

ResidualNormOutputs fused_residual_norm(const Residual& residual, const NormWeights& norm, NormedForms forms) {
  const autograd::Checks check("fused_residual_norm");
  const auto [sum, normed] = run_sum_and_norm(check, checked_sum(check, residual), norm, forms);
  const at::Tensor& rounded = normed.rounded_output;
  return {sum, forms != NormedForms::kForProjection ? normed.output : at::Tensor(),
          forms == NormedForms::kPlain || rounded.defined() ? rounded : normed.output};
}

}  // namespace heddle
