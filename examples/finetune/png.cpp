#include <heddle/examples/finetune/png.h>

#include <algorithm>

namespace heddle::finetune {
namespace {

std::string big_endian(size_t value) {
  return {static_cast<char>(value >> 24U), static_cast<char>(value >> 16U), static_cast<char>(value >> 8U),
          static_cast<char>(value)};
}

std::string chunk(const std::string& type, const std::string& data) {
  uint32_t crc = ~0U;
  for (const char byte : type + data) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0xEDB88320U);
  }
  return big_endian(data.size()) + type + data + big_endian(~crc);
}

// A zlib stream of stored blocks.
std::string zlib_stream(const std::string& bytes) {
  constexpr size_t kBlock = 0xFFFF;
  constexpr uint32_t kAdlerModulus = 65521;
  std::string stream = "\x78\x01";
  for (size_t start = 0; start < bytes.size(); start += kBlock) {
    const size_t size = std::min(kBlock, bytes.size() - start);
    for (const size_t byte : {size_t{start + size == bytes.size() ? 1U : 0U}, size, size >> 8U, ~size, ~size >> 8U}) {
      stream += static_cast<char>(byte);
    }
    stream.append(bytes, start, size);
  }
  uint32_t low = 1;
  uint32_t high = 0;
  for (const char byte : bytes) {
    low = (low + static_cast<uint8_t>(byte)) % kAdlerModulus;
    high = (high + low) % kAdlerModulus;
  }
  return stream + big_endian((high << 16U) | low);
}

}  // namespace

std::string encode_png(std::span<const uint8_t> pixels, uint32_t width, uint32_t height) {
  std::string rows;
  for (size_t row = 0; row < height; ++row) {
    const std::span<const uint8_t> line = pixels.subspan(row * 3 * width, size_t{3} * width);
    rows += '\0';  // no filter
    rows.append(line.begin(), line.end());
  }
  const std::string eight_bit_rgb{8, 2, 0, 0, 0};
  return "\x89PNG\r\n\x1A\n" + chunk("IHDR", big_endian(width) + big_endian(height) + eight_bit_rgb) +
         chunk("IDAT", zlib_stream(rows)) + chunk("IEND", "");
}

}  // namespace heddle::finetune
