#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <heddle/training/loss_scaler.h>

#include <unordered_map>
#include <unordered_set>

namespace heddle {

bool LossScaler::unscale(const std::vector<at::Tensor>& parameters) {
  std::unordered_map<at::Device, std::vector<at::Tensor>> by_device;
  std::unordered_set<const void*> seen;  // a tied parameter is listed twice
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.grad().defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
    by_device[parameter.device()].push_back(parameter.grad());
  }
  bool is_finite = true;
  for (const auto& [device, gradients] : by_device) {
    at::Tensor overflows = gradients.front().new_zeros({1}, at::kFloat);
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, overflows, overflows.new_full({1}, 1 / factor));
    is_finite = is_finite && overflows.item<float>() == 0;
  }
  return update(is_finite);
}

bool LossScaler::update(bool is_finite) {
  constexpr double kSmallest = 0x1p-24;  // below it, float16 rounds a gradient of 1 to 0
  constexpr double kLargest = 0x1p64;
  good_steps = is_finite ? good_steps + 1 : 0;
  if (!is_finite) factor /= 2;
  if (factor < kSmallest) throw std::runtime_error("LossScaler: the gradients are not finite under any factor");
  if (good_steps >= growth_interval) {
    factor = std::min(2 * factor, kLargest);
    good_steps = 0;
  }
  return is_finite;
}

}  // namespace heddle
