#pragma once

// What a checkpoint keeps of a frozen parameter that it leaves out, to tell that parameter from any other.

#include <heddle/training/safetensors.h>

#include <string>

namespace heddle::training {

/// Returns the tensors that stand for the parameter `name`: `frozen/NAME`, a few of its values, and `digest/TYPE/NAME`,
/// a digest of all of them in its own type and in each smaller float type.
TensorMap fingerprint_of(const std::string& name, const at::Tensor& parameter);

/// Whether `parameter` is the one whose fingerprint is in `checkpoint`, or the same values in another float type.
bool has_fingerprint(const std::string& name, const at::Tensor& parameter, const LazyTensors& checkpoint);

}  // namespace heddle::training
