#include <ATen/autocast_mode.h>
#include <heddle/autograd/support/autocast.h>
#include <heddle/backends/gemm/float8.h>
#include <heddle/training/autocast.h>

namespace heddle {

AutocastGuard::AutocastGuard(c10::DeviceType device, c10::ScalarType type)
    : device_(device),
      was_enabled_(at::autocast::is_autocast_enabled(device)),
      previous_type_(at::autocast::get_autocast_dtype(device)),
      used_float8_(autograd::uses_float8()) {
  const bool is_float8 = type == at::kFloat8_e4m3fn;
  TORCH_CHECK_VALUE(type == at::kBFloat16 || type == at::kHalf || type == at::kFloat || is_float8,
                    "AutocastGuard: type must be bfloat16, float16, float32 or float8_e4m3fn, but is ", type);
  at::autocast::set_autocast_enabled(device, type != at::kFloat);
  if (type != at::kFloat) at::autocast::set_autocast_dtype(device, is_float8 ? at::kBFloat16 : type);
  autograd::set_uses_float8(is_float8);
  at::autocast::increment_nesting();
  at::autocast::clear_cache();
}

AutocastGuard::~AutocastGuard() {
  // The cache holds casts of the weights. They would outlive the optimizer's step, or serve a guard of another type.
  at::autocast::clear_cache();
  at::autocast::decrement_nesting();
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, previous_type_);
  autograd::set_uses_float8(used_float8_);
}

void require_float8(c10::Device device) {
  const std::string lack = backends::gemm::lack_of_float8(device);
  TORCH_CHECK_VALUE(lack.empty(), lack);
}

}  // namespace heddle
