#include <heddle/examples/finetune/tasks/png.h>
#include <png.h>

#include <stdexcept>

namespace heddle::finetune {

std::string encode_png(const at::Tensor& picture) {
  const at::Tensor pixels =
      picture.clamp(0, 1).mul(255).round().permute({1, 2, 0}).to(at::kCPU, at::kByte).contiguous();
  png_image image{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<uint32_t>(pixels.size(1)),
                  .height = static_cast<uint32_t>(pixels.size(0)),
                  .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &size, 0, pixels.const_data_ptr(), 0, nullptr) == 0) {
    throw std::runtime_error(std::string("cannot encode a PNG picture: ") + image.message);
  }
  bytes.resize(size);
  return bytes;
}

}  // namespace heddle::finetune
