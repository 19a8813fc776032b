#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/rotary.h>

namespace heddle {

at::Tensor apply_rotary(const at::Tensor& input, const RotaryTables& tables, const at::Tensor& norm_weight, double eps,
                        bool zero_centered) {
  const autograd::Checks check("apply_rotary");
  check.floats("input", input);
  check(input.dim() == 4, "input must be [B, H, S, D], but is ", input.sym_sizes());
  if (norm_weight.defined()) check.float_vector("norm_weight", norm_weight, input.sym_size(3), "input", input);
  const NormType norm_type = zero_centered ? NormType::kZeroCenteredRms : NormType::kRms;
  const backends::Rotary::Call call{{input, norm_weight}, checked_rotary(check, input, tables, norm_type, eps)};
  check(call.is_needed(), "it needs cos and sin, or a norm_weight");
  return autograd::run_rotary(call).output;
}

}  // namespace heddle
