#include <ATen/ATen.h>
#include <heddle/training/optimizer.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

namespace heddle {
namespace {

using torch::optim::AdamWOptions;
using torch::optim::AdamWParamState;

// One launch of the fused kernel takes these lists.
struct Batch {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::vector<at::Tensor> averages;
  std::vector<at::Tensor> squares;
  std::vector<at::Tensor> largest_squares;
};

// The kernel walks all of a parameter's tensors by the same offsets, and is silently wrong if their layouts differ.
at::Tensor laid_out_as(const at::Tensor& parameter, const at::Tensor& tensor) {
  if (!tensor.defined()) return at::zeros_like(parameter);
  const bool same = tensor.strides() == parameter.strides() && tensor.options().type_equal(parameter.options()) &&
                    tensor.device() == parameter.device();
  return same ? tensor : at::empty_like(parameter).copy_(tensor);
}

}  // namespace

at::Tensor FusedAdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  const at::NoGradGuard no_grad;
  for (torch::optim::OptimizerParamGroup& group : param_groups_) {
    const auto& options = dynamic_cast<const AdamWOptions&>(group.options());
    std::map<std::tuple<std::string, at::ScalarType, int64_t>, Batch> batches;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      TORCH_CHECK_VALUE(parameter.is_non_overlapping_and_dense() && !parameter.grad().is_sparse(),
                        "FusedAdamW: parameters and gradients must be dense, but one of shape ", parameter.sizes(),
                        " is not");
      auto& slot = state_[parameter.unsafeGetTensorImpl()];
      if (!slot) slot = std::make_unique<AdamWParamState>();
      auto& state = dynamic_cast<AdamWParamState&>(*slot);
      Batch& batch = batches[{parameter.device().str(), parameter.scalar_type(), ++state.step()}];
      batch.parameters.push_back(parameter);
      batch.gradients.push_back(laid_out_as(parameter, parameter.grad()));
      batch.averages.push_back(state.exp_avg() = laid_out_as(parameter, state.exp_avg()));
      batch.squares.push_back(state.exp_avg_sq() = laid_out_as(parameter, state.exp_avg_sq()));
      if (options.amsgrad()) {
        batch.largest_squares.push_back(state.max_exp_avg_sq() = laid_out_as(parameter, state.max_exp_avg_sq()));
      }
    }
    for (const auto& [key, batch] : batches) {
      const std::vector steps(batch.parameters.size(),
                              batch.parameters.front().new_full({}, std::get<int64_t>(key), at::kFloat));
      at::_fused_adamw_(batch.parameters, batch.gradients, batch.averages, batch.squares, batch.largest_squares, steps,
                        options.lr(), std::get<0>(options.betas()), std::get<1>(options.betas()),
                        options.weight_decay(), options.eps(), options.amsgrad(), /*maximize=*/false);
      for (const at::Tensor& parameter : batch.parameters) parameter.unsafeGetTensorImpl()->bump_version();
    }
  }
  return loss;
}

at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm) {
  TORCH_CHECK_VALUE(max_norm > 0, "clip_grad_norm: max_norm must be positive, but is ", max_norm);
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) gradients.push_back(parameter.grad());
  }
  if (gradients.empty()) return at::zeros({});
  const bool is_wide =
      std::ranges::any_of(gradients, [](const at::Tensor& gradient) { return gradient.scalar_type() == at::kDouble; });
  at::Tensor norm = at::stack(at::_foreach_norm(gradients, 2, is_wide ? at::kDouble : at::kFloat)).norm();
  at::_foreach_mul_(gradients, (max_norm / norm).clamp_max_(1));
  return norm;
}

double WarmupSchedule::rate(int64_t step) const {
  if (step < warmup_steps) return peak * static_cast<double>(step + 1) / static_cast<double>(warmup_steps);
  if (decay == Decay::kNone) return peak;
  const auto span = static_cast<double>(std::max<int64_t>(total_steps - 1 - warmup_steps, 1));
  const double progress = std::min(static_cast<double>(step - warmup_steps) / span, 1.0);
  return std::lerp(peak, floor, decay == Decay::kLinear ? progress : (1 - std::cos(std::numbers::pi * progress)) / 2);
}

void WarmupSchedule::apply(torch::optim::Optimizer& optimizer, int64_t step) const {
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) group.options().set_lr(rate(step));
}

}  // namespace heddle
