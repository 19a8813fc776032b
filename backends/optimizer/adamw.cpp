#include <ATen/TensorOperators.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/stack.h>
#include <heddle/backends/optimizer/adamw.h>
#include <heddle/backends/runtime/kernels.h>

#include <algorithm>

namespace heddle::backends::adamw {
namespace {

bool has_kernels(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && tensor.is_cuda() && tensor.layout() == at::kStrided &&
         tensor.is_non_overlapping_and_dense() && lack_of_kernels(tensor.device()).empty();
}

// ATen's kernel would write the scaled gradients back, so it gets scaled copies, one at a time.
void update_in_aten(const Group& group, const Scaling& scaling) {
  const at::Tensor& first = group.parameters.front().values;
  const at::Tensor step = first.new_full({}, group.step, at::kFloat);
  at::Tensor factor;
  if (scaling.norm.defined())
    factor = ((scaling.max_norm / scaling.norm).clamp_max_(1) * scaling.unscale).to(first.device());
  const bool is_unit = !factor.defined() || (factor.is_cpu() && factor.item<double>() == 1);
  for (const auto& [values, gradient, exp_avg, exp_avg_sq, max_exp_avg_sq] : group.parameters) {
    const at::TensorList maxima(&max_exp_avg_sq, max_exp_avg_sq.defined() ? 1 : 0);
    at::_fused_adamw_(values, is_unit ? gradient : gradient * factor, exp_avg, exp_avg_sq, maxima, step,
                      group.learning_rate, group.beta1, group.beta2, group.weight_decay, group.epsilon,
                      max_exp_avg_sq.defined(), /*maximize=*/false);
  }
}

}  // namespace

at::Tensor joint_norm(const std::vector<at::Tensor>& gradients, double unscale) {
  const at::Device device = gradients.front().device();
  if constexpr (kWithCuda) {
    const auto suits = [&](const at::Tensor& gradient) { return gradient.device() == device && has_kernels(gradient); };
    if (std::ranges::all_of(gradients, suits)) return sum_squares_cuda(gradients, unscale).sqrt_();
  }
  const bool has_double =
      std::ranges::any_of(gradients, [](const at::Tensor& gradient) { return gradient.scalar_type() == at::kDouble; });
  std::vector<at::Tensor> norms = at::_foreach_norm(gradients, 2, has_double ? at::kDouble : at::kFloat);
  for (at::Tensor& norm : norms) norm = norm.to(device);
  return at::stack(norms).norm() * unscale;
}

void update(const Group& group, const Scaling& scaling) {
  const Parameter& first = group.parameters.front();
  const bool is_fused = kWithCuda && has_kernels(first.values) && !first.max_exp_avg_sq.defined();
  if (!is_fused) {
    update_in_aten(group, scaling);
  } else if constexpr (kWithCuda) {
    update_cuda(group, scaling);
  }
  for (const Parameter& parameter : group.parameters) parameter.values.unsafeGetTensorImpl()->bump_version();
}

}  // namespace heddle::backends::adamw
