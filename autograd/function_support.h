#pragma once

// What our torch::autograd::Functions share.
//
// A Function's differentiable inputs are a fixed row of slots, of which some may be undefined. It is applied as
// `apply(present(slots), settings)`, saves the slots first, and its backward returns `Slots::gradients`.

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/custom_function.h>

#include <functional>
#include <vector>

namespace heddle::autograd {

using Tensors = torch::autograd::variable_list;
using Context = torch::autograd::AutogradContext;

Tensors present(const Tensors& slots);

/// A Function's slots, in its backward pass.
class Slots {
 public:
  Slots(const Context& context, const Tensors& saved, size_t count);

  [[nodiscard]] bool needs(size_t slot) const { return needed_[slot]; }

  /// What backward returns, from a gradient or an undefined tensor for each slot.
  [[nodiscard]] Tensors gradients(const Tensors& by_slot) const;

  /// The same, and differentiable again, by running `compose` on the slots under autograd.
  [[nodiscard]] Tensors recompute(const std::function<Tensors(const Tensors&)>& compose, const Tensors& grad_outputs) const;

 private:
  Tensors inputs_;
  std::vector<bool> needed_;
};

/// The type that autocast would give an activation or a projection's weight.
at::ScalarType autocast_type(const at::Tensor& tensor);

/// The tensor in that type. Undefined stays undefined.
at::Tensor autocast(const at::Tensor& tensor);

/// Turns autocast off, which would otherwise round float32 scores inside a forward or backward pass.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

}  // namespace heddle::autograd
