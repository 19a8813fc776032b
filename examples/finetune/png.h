#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace heddle::finetune {

/// A PNG file of 8-bit RGB pixels, row by row. It is not compressed, which spares the build an image library.
std::string encode_png(std::span<const uint8_t> pixels, uint32_t width, uint32_t height);

}  // namespace heddle::finetune
