#include <heddle/autograd/saved/ledger.h>
#include <heddle/autograd/support/function.h>

namespace heddle::autograd {

void save_activations(Context& context, const Tensors& tensors) {
  context.save_for_backward(Ledger::current() != nullptr ? Ledger::current()->save(tensors) : tensors);
}

Tensors saved_in(const Context& context) { return Ledger::restore_saved(context.get_saved_variables()); }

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

}  // namespace heddle::autograd
