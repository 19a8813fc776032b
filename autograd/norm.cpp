#include <heddle/autograd/layers/modulation.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/norm.h>

namespace heddle {

at::Tensor fused_norm(const at::Tensor& input, const NormWeights& norm) {
  return autograd::run_norm(modulated_norm(autograd::Checks("fused_norm"), input, norm, /*rounds=*/false)).output;
}

at::Tensor fused_layer_norm(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias, double eps) {
  const autograd::Checks check("fused_layer_norm");
  return autograd::run_norm(checked_norm(check, "", {input, weight, bias}, NormType::kLayer, eps, /*rounds=*/false))
      .output;
}

at::Tensor fused_rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps, bool zero_centered) {
  const autograd::Checks check("fused_rms_norm");
  const NormType type = zero_centered ? NormType::kZeroCenteredRms : NormType::kRms;
  return autograd::run_norm(checked_norm(check, "", {input, weight}, type, eps, /*rounds=*/false)).output;
}

}  // namespace heddle
