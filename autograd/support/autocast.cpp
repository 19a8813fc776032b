#include <ATen/autocast_mode.h>
#include <heddle/autograd/support/autocast.h>

namespace heddle::autograd {

at::ScalarType autocast_type(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  const bool casts = tensor.is_floating_point() && tensor.scalar_type() != at::kDouble &&
                     at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
  return casts ? at::autocast::get_autocast_dtype(device) : tensor.scalar_type();
}

at::Tensor autocast(const at::Tensor& tensor) {
  if (!tensor.defined() || autocast_type(tensor) == tensor.scalar_type()) return tensor;
  return at::autocast::cached_cast(autocast_type(tensor), tensor, tensor.device().type());
}

}  // namespace heddle::autograd
