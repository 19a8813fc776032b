#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace heddle::finetune {

/// Returns the bytes of a PNG file for an image [3, H, W]. Its values are clamped to [0, 1].
std::string encode_png(const at::Tensor& picture);

}  // namespace heddle::finetune
