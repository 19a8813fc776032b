#pragma once

// The safetensors format. Every function throws std::runtime_error that names the file and the cause.

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace heddle {

using TensorMap = std::map<std::string, at::Tensor>;
using Metadata = std::map<std::string, std::string>;

/// A tensor that takes no memory until it is read, so that a large model can be loaded or saved one tensor at a time.
struct HEDDLE_API LazyTensor {
  LazyTensor() = default;
  LazyTensor(at::IntArrayRef sizes, at::ScalarType type, std::function<at::Tensor()> reader);
  LazyTensor(const at::Tensor& tensor);  // NOLINT(google-explicit-constructor): it stands for that tensor

  at::Tensor like;  ///< a tensor of the same shape and type, perhaps without data
  std::function<at::Tensor()> read;
};

using LazyTensors = std::map<std::string, LazyTensor>;

/// Reads CPU tensors from a file, from the index of a sharded model, or from a folder that holds `model.safetensors`
/// or else `model.safetensors.index.json`. A header that does not match its file is refused before any tensor is
/// allocated.
HEDDLE_API TensorMap load_safetensors(const std::filesystem::path& path);

/// As `load_safetensors`, but reads only the headers. The files stay open while their tensors live, and one thread at a
/// time may read them.
HEDDLE_API LazyTensors open_safetensors(const std::filesystem::path& path);

/// Reads the text entries of one file's header.
HEDDLE_API Metadata load_safetensors_metadata(const std::filesystem::path& file);

/// Writes tensors from any device. The file is replaced atomically.
HEDDLE_API void save_safetensors(const TensorMap& tensors, const std::filesystem::path& file,
                                 const Metadata& metadata = {});

/// As `save_safetensors`, but reads each tensor only as it is written.
HEDDLE_API void stream_safetensors(const LazyTensors& tensors, const std::filesystem::path& file,
                                   const Metadata& metadata = {});

/// Writes `model-0000i-of-0000n.safetensors` and their index into a folder, as Hugging Face does. The shards replace a
/// `model.safetensors` there.
HEDDLE_API void save_sharded_safetensors(const TensorMap& tensors, const std::filesystem::path& folder,
                                         int64_t max_shard_bytes);

}  // namespace heddle
