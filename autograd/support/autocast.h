#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <heddle/autograd/support/checks.h>

namespace heddle::autograd {

/// Turns autocast off, which would otherwise round float32 scores inside a forward or backward pass.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

/// Whether this thread's linear layers take their bfloat16 GEMMs in FP8. AutocastGuard sets it.
bool uses_float8();
void set_uses_float8(bool is_on);

/// Returns the type that autocast would give an activation or a projection's weight.
at::ScalarType autocast_type(const at::Tensor& tensor);
at::ScalarType autocast_type(at::ScalarType type, at::Device device);

/// Returns the tensor in that type. An undefined tensor stays undefined.
at::Tensor autocast(const at::Tensor& tensor);

/// Returns a weight for a GEMM with `input`, which is in autocast's type. A float32 weight stays as it is: the
/// operation rounds it, and writes its gradient in float32. No cast is cached, so a call sees every change of a weight.
at::Tensor checked_weight(const Checks& check, std::string_view name, const at::Tensor& weight,
                          std::string_view input_name, const at::Tensor& input);

}  // namespace heddle::autograd
