#include <ATen/autocast_mode.h>
#include <heddle/autograd/function_support.h>
#include <torch/csrc/autograd/autograd.h>

namespace heddle::autograd {

Tensors present(const Tensors& slots) {
  Tensors defined;
  std::ranges::copy_if(slots, std::back_inserter(defined), &at::Tensor::defined);
  return defined;
}

Slots::Slots(const Context& context, const Tensors& saved, size_t count)
    : inputs_(saved.begin(), saved.begin() + static_cast<ptrdiff_t>(count)) {
  size_t edge = 0;
  for (const at::Tensor& input : inputs_) needed_.push_back(input.defined() && context.needs_input_grad(edge++));
}

Tensors Slots::gradients(const Tensors& by_slot) const {
  Tensors by_argument;
  for (size_t slot = 0; slot < inputs_.size(); ++slot) {
    if (inputs_[slot].defined()) by_argument.push_back(needs(slot) ? by_slot[slot] : at::Tensor());
  }
  by_argument.emplace_back();  // the settings
  return by_argument;
}

Tensors Slots::recompute(const std::function<Tensors(const Tensors&)>& compose, const Tensors& grad_outputs) const {
  // Without aliases, a tensor that fills several slots would get the sum of their gradients in each.
  Tensors aliases = inputs_;
  Tensors wanted;
  for (size_t slot = 0; slot < aliases.size(); ++slot) {
    if (needs(slot)) wanted.push_back(aliases[slot] = aliases[slot].alias());
  }
  const Tensors outputs = compose(aliases);
  Tensors roots;
  Tensors seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!grad_outputs[i].defined() || !outputs[i].requires_grad()) continue;
    roots.push_back(outputs[i]);
    seeds.push_back(grad_outputs[i]);
  }
  Tensors by_slot(inputs_.size());
  if (roots.empty() || wanted.empty()) return gradients(by_slot);
  const Tensors found = torch::autograd::grad(roots, wanted, seeds, /*retain_graph=*/true, /*create_graph=*/true, /*allow_unused=*/true);
  for (size_t slot = 0, next = 0; slot < by_slot.size(); ++slot) {
    if (needs(slot)) by_slot[slot] = found[next++];
  }
  return gradients(by_slot);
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
