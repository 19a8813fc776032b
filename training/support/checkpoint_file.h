#pragma once

// What makes a safetensors file a checkpoint: its version and its checksum. Earlier versions open as the present one.

#include <heddle/training/safetensors.h>

#include <cstdint>
#include <string_view>

namespace torch::nn {
class Module;
}

namespace heddle::training {

/// Each round is a bijection of the sum, so a change to any one word changes the result.
class Checksum {
 public:
  void add(std::string_view bytes);
  /// Adds a contiguous tensor on the host.
  void add_tensor(const at::Tensor& tensor, bool with_type_and_shape = true);

  [[nodiscard]] uint64_t sum() const { return sum_; }

 private:
  uint64_t sum_ = 1;
};

/// Writes the tensors, with the version and the checksum added to `metadata`. Each tensor is read twice.
void write_checkpoint(const LazyTensors& tensors, const std::filesystem::path& file, Metadata metadata);

/// Opens a checkpoint of any version, with the names that the model has today. `metadata` is the file's own. Throws
/// std::runtime_error if the file is damaged, or is no checkpoint.
LazyTensors open_checkpoint(const std::filesystem::path& file, const Metadata& metadata,
                            const torch::nn::Module& model);

}  // namespace heddle::training
