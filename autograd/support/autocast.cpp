#include <ATen/autocast_mode.h>
#include <heddle/autograd/support/autocast.h>

namespace heddle::autograd {
namespace {

thread_local bool is_float8_on = false;

}  // namespace

bool uses_float8() { return is_float8_on; }
void set_uses_float8(bool is_on) { is_float8_on = is_on; }

at::ScalarType autocast_type(const at::Tensor& tensor) { return autocast_type(tensor.scalar_type(), tensor.device()); }

at::ScalarType autocast_type(at::ScalarType type, at::Device device) {
  const bool casts = at::isFloatingType(type) && type != at::kDouble &&
                     at::autocast::is_autocast_available(device.type()) &&
                     at::autocast::is_autocast_enabled(device.type());
  return casts ? at::autocast::get_autocast_dtype(device.type()) : type;
}

at::Tensor autocast(const at::Tensor& tensor) {
  if (!tensor.defined() || autocast_type(tensor) == tensor.scalar_type()) return tensor;
  return at::autocast::cached_cast(autocast_type(tensor), tensor, tensor.device().type());
}

at::Tensor checked_weight(const Checks& check, std::string_view name, const at::Tensor& weight,
                          std::string_view input_name, const at::Tensor& input) {
  check.floats(name, weight);
  check.same_device(name, weight, input_name, input);
  if (weight.scalar_type() == at::kFloat && autocast_type(weight) == input.scalar_type()) return weight;
  at::Tensor cast = weight.to(autocast_type(weight));
  check.same_kind(name, cast, input_name, input);
  return cast;
}

}  // namespace heddle::autograd
