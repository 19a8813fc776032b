#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <heddle/autograd/support/checks.h>

namespace heddle::autograd {

/// Turns autocast off, which would otherwise round float32 scores inside a forward or backward pass.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// Returns the type that autocast would give an activation or a projection's weight.
at::ScalarType autocast_type(const at::Tensor& tensor);

/// Returns the tensor in that type. An undefined tensor stays undefined.
at::Tensor autocast(const at::Tensor& tensor);

/// Returns a weight for a GEMM with `input`, which is in autocast's type. A float32 weight that trains stays as it is:
/// the operation rounds it, and writes its gradient in float32.
at::Tensor checked_weight(const Checks& check, std::string_view name, const at::Tensor& weight,
                          std::string_view input_name, const at::Tensor& input);

}  // namespace heddle::autograd
