#include <ATen/ATen.h>
#include <heddle/backends/optimizer/adamw.h>
#include <heddle/training/optimizer.h>
#include <heddle/training/sharded_optimizer.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <numbers>
#include <typeinfo>
#include <unordered_set>

namespace heddle {
namespace {

using torch::optim::AdamWOptions;
using torch::optim::AdamWParamState;

// The kernel walks all of a parameter's tensors by the same offsets, and is silently wrong if their layouts differ.
at::Tensor laid_out_as(const at::Tensor& parameter, const at::Tensor& tensor) {
  if (!tensor.defined()) return at::zeros_like(parameter);
  const bool same = tensor.strides() == parameter.strides() && tensor.options().type_equal(parameter.options()) &&
                    tensor.device() == parameter.device();
  return same ? tensor : at::empty_like(parameter).copy_(tensor);
}

/// `Module::parameters()` lists a tied parameter once for each of its names.
class EachOnce {
 public:
  /// Whether the parameter has a gradient, and has not come before.
  bool takes(const at::Tensor& parameter) {
    return parameter.grad().defined() && seen_.insert(parameter.unsafeGetTensorImpl()).second;
  }

 private:
  std::unordered_set<const void*> seen_;
};

// Of a sparse gradient, this returns the values.
std::vector<at::Tensor> gradients_of(const std::vector<at::Tensor>& parameters) {
  EachOnce each_once;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    if (!each_once.takes(parameter)) continue;
    at::Tensor& gradient = parameter.mutable_grad();
    if (gradient.is_sparse()) gradient = gradient.coalesce();
    gradients.push_back(gradient.is_sparse() ? gradient._values() : gradient);
  }
  return gradients;
}

std::vector<at::Tensor> gradients_of(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    std::ranges::copy(group.params(), std::back_inserter(parameters));
  }
  return gradients_of(parameters);
}

// A ratio that is taken anew at each step would drift by its rounding errors, and a resumed run, which starts from the
// first one, would get other rates. Rounding to fewer digits than a double has removes those errors.
double steady_ratio(double rate, double first) {
  constexpr int kDigits = 14;
  std::array<char, 32> text{};
  double ratio = rate / first;
  const char* const end =
      std::to_chars(text.data(), text.data() + text.size(), ratio, std::chars_format::general, kDigits).ptr;
  std::from_chars(text.data(), end, ratio);
  return ratio;
}

void update_all(torch::optim::AdamW& optimizer, const backends::adamw::Scaling& scaling) {
  EachOnce each_once;
  for (torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const auto& options = dynamic_cast<const AdamWOptions&>(group.options());
    std::map<std::tuple<at::DeviceType, at::DeviceIndex, at::ScalarType, int64_t>,
             std::vector<backends::adamw::Parameter>>
        alike;
    for (const at::Tensor& parameter : group.params()) {
      if (!each_once.takes(parameter)) continue;
      TORCH_CHECK_VALUE(parameter.is_non_overlapping_and_dense() && !parameter.grad().is_sparse(),
                        "FusedAdamW: parameters and gradients must be dense, but one of shape ", parameter.sizes(),
                        " is not");
      auto& slot = optimizer.state()[parameter.unsafeGetTensorImpl()];
      if (!slot) slot = std::make_unique<AdamWParamState>();
      auto& state = dynamic_cast<AdamWParamState&>(*slot);
      state.exp_avg(laid_out_as(parameter, state.exp_avg())).exp_avg_sq(laid_out_as(parameter, state.exp_avg_sq()));
      if (options.amsgrad()) state.max_exp_avg_sq(laid_out_as(parameter, state.max_exp_avg_sq()));
      const at::Device device = parameter.device();
      alike[{device.type(), device.index(), parameter.scalar_type(), ++state.step()}].push_back(
          {parameter, laid_out_as(parameter, parameter.grad()), state.exp_avg(), state.exp_avg_sq(),
           options.amsgrad() ? state.max_exp_avg_sq() : at::Tensor()});
    }
    const auto [beta1, beta2] = options.betas();
    for (auto& [key, parameters] : alike) {
      backends::adamw::update({std::move(parameters), std::get<int64_t>(key), options.lr(), beta1, beta2, options.eps(),
                               options.weight_decay()},
                              scaling);
    }
  }
}

at::Tensor clip_and_then_step(torch::optim::Optimizer& optimizer, double max_norm, LossScaler* scaler) {
  const at::NoGradGuard no_grad;
  const std::vector<at::Tensor> gradients = gradients_of(optimizer);
  if (gradients.empty()) return at::zeros({});
  const double unscale = scaler != nullptr ? 1 / scaler->factor : 1;
  at::Tensor norm = backends::adamw::joint_norm(gradients, unscale);
  if (scaler != nullptr && !scaler->update(std::isfinite(norm.item<double>()))) return norm;
  at::_foreach_mul_(gradients, (max_norm / norm).clamp_max_(1) * unscale);
  optimizer.step();
  return norm;
}

}  // namespace

at::Tensor FusedAdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_gradients(true);
    loss = closure();
  }
  before_step();
  const at::NoGradGuard no_grad;
  update_all(*this, {});
  after_step();
  return loss;
}

at::Tensor FusedAdamW::clip_and_step(double max_norm, LossScaler* scaler) {
  TORCH_CHECK_VALUE(max_norm > 0, "FusedAdamW: max_norm must be positive, but is ", max_norm);
  // A caller's subclass may have a step of its own.
  if (typeid(*this) != typeid(FusedAdamW) && typeid(*this) != typeid(ShardedAdamW)) {
    return clip_and_then_step(*this, max_norm, scaler);
  }
  before_step();
  const at::NoGradGuard no_grad;
  const std::vector<at::Tensor> gradients = gradients_of(*this);
  if (gradients.empty()) return at::zeros({});
  const double unscale = scaler != nullptr ? 1 / scaler->factor : 1;
  at::Tensor norm = whole_norm(backends::adamw::joint_norm(gradients, unscale));
  if (scaler != nullptr && !scaler->update(std::isfinite(norm.item<double>()))) return norm;
  update_all(*this, {unscale, norm, max_norm});
  after_step();
  return norm;
}

at::Tensor clip_and_step(torch::optim::Optimizer& optimizer, double max_norm, LossScaler* scaler) {
  TORCH_CHECK_VALUE(max_norm > 0, "clip_and_step: max_norm must be positive, but is ", max_norm);
  if (auto* const fused = dynamic_cast<FusedAdamW*>(&optimizer)) return fused->clip_and_step(max_norm, scaler);
  return clip_and_then_step(optimizer, max_norm, scaler);
}

at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm) {
  TORCH_CHECK_VALUE(max_norm > 0, "clip_grad_norm: max_norm must be positive, but is ", max_norm);
  const at::NoGradGuard no_grad;
  const std::vector<at::Tensor> gradients = gradients_of(parameters);
  if (gradients.empty()) return at::zeros({});
  at::Tensor norm = backends::adamw::joint_norm(gradients);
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
  // The rates themselves hold their ratios, so groups that differ get this in place of 0. It moves no weight.
  constexpr double kNearlyZero = 0x1p-500;
  auto& groups = optimizer.param_groups();
  const auto rate_in = [](const torch::optim::OptimizerParamGroup& group) { return group.options().get_lr(); };
  if (std::ranges::adjacent_find(groups, std::not_equal_to(), rate_in) == groups.end()) {
    for (auto& group : groups) group.options().set_lr(rate(step));
    return;
  }
  const double first = rate_in(*std::ranges::find_if(groups, [](double own) { return own != 0; }, rate_in));
  for (auto& group : groups)
    group.options().set_lr(std::max(rate(step), kNearlyZero) * steady_ratio(rate_in(group), first));
}

}  // namespace heddle
