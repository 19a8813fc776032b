#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace heddle::autograd {

/// Turns autocast off, which would otherwise round float32 scores inside a forward or backward pass.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// Returns the type that autocast would give an activation or a projection's weight.
at::ScalarType autocast_type(const at::Tensor& tensor);

/// Returns the tensor in that type. An undefined tensor stays undefined.
at::Tensor autocast(const at::Tensor& tensor);

}  // namespace heddle::autograd
