#pragma once

#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/keys.h>

namespace heddle::finetune {

/// The prepared images of the autoencoder task. Their file is mapped.
class Images {
 public:
  Images() = default;
  explicit Images(const DataSource& data) : pixels_(data.map("pixels.bin", at::kByte)) {
    int64_t offset = 0;
    for (const nlohmann::json& size : read_json(data.file("sizes.json"))) {
      places_.push_back({offset, size.at(0), size.at(1)});
      offset += places_.back().height * places_.back().width * 3;
    }
  }

  [[nodiscard]] int64_t size() const { return std::ssize(places_); }

  /// Returns bytes [H, W, 3].
  [[nodiscard]] at::Tensor operator[](int64_t number) const {
    const auto [offset, height, width] = places_.at(number);
    return pixels_.narrow(0, offset, height * width * 3).view({height, width, 3});
  }

  /// Turns bytes [B, H, W, 3] into a model's input.
  static at::Tensor as_input(const at::Tensor& bytes, at::Device device) {
    return bytes.to(device, /*non_blocking=*/true).permute({0, 3, 1, 2}).contiguous().div(255);
  }

 private:
  /// Where an image lies among the pixels.
  struct Place {
    int64_t offset;
    int64_t height;
    int64_t width;
  };

  at::Tensor pixels_;
  std::vector<Place> places_;
};

}  // namespace heddle::finetune
