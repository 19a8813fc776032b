#include <ATen/autocast_mode.h>
#include <heddle/autograd/support/function.h>
#include <torch/csrc/autograd/autograd.h>

namespace heddle::autograd {

Presence::Presence(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) defined_.push_back(tensor.defined());
}

Tensors Presence::compact(const Tensors& all) const {
  Tensors compacted;
  for (size_t i = 0; i < defined_.size(); ++i) {
    if (defined_[i]) compacted.push_back(all[i]);
  }
  return compacted;
}

Tensors Presence::spread(const Tensors& compacted) const {
  Tensors all(defined_.size());
  for (size_t i = 0, next = 0; i < all.size(); ++i) {
    if (defined_[i]) all[i] = compacted[next++];
  }
  return all;
}

Tensors Backward::recompute(const std::function<Tensors(const Tensors&)>& compose) const {
  // Without aliases, a tensor that is given as several inputs would get the sum of their gradients for each.
  Tensors inputs(needed.size());
  Tensors wanted(needed.size());
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = needed[i] ? (wanted[i] = saved[i].alias()) : saved[i];
  Tensors outputs = compose(inputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!incoming[i].defined() || !outputs[i].requires_grad()) outputs[i].reset();
  }
  const Presence roots(outputs);
  const Presence leaves(wanted);
  if (roots.compact(outputs).empty() || leaves.compact(wanted).empty()) return Tensors(needed.size());
  return leaves.spread(torch::autograd::grad(roots.compact(outputs), leaves.compact(wanted), roots.compact(incoming),
                                             /*retain_graph=*/true, /*create_graph=*/true, /*allow_unused=*/true));
}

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
