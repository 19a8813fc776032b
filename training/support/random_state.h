#pragma once

#include <ATen/core/Tensor.h>

namespace heddle::training {

/// The state of a device's default generator, as bytes on the CPU.
at::Tensor random_state(at::Device device);

void set_random_state(at::Device device, const at::Tensor& state);

}  // namespace heddle::training
