#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace heddle::finetune {

/// Returns the bytes of a PNG file for 8-bit RGB pixels, which come row by row.
std::string encode_png(std::span<const uint8_t> pixels, uint32_t width, uint32_t height);

}  // namespace heddle::finetune
