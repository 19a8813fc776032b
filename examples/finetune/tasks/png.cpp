#include <heddle/examples/finetune/tasks/png.h>
#include <png.h>

#include <stdexcept>

namespace heddle::finetune {

std::string encode_png(std::span<const uint8_t> pixels, uint32_t width, uint32_t height) {
  png_image image{.version = PNG_IMAGE_VERSION, .width = width, .height = height, .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &size, 0, pixels.data(), 0, nullptr) == 0) {
    throw std::runtime_error(std::string("cannot encode a PNG picture: ") + image.message);
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace heddle::finetune
