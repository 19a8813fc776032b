#pragma once

// The safetensors format. Every function throws std::runtime_error that names the file and the cause.

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <filesystem>
#include <map>
#include <string>

namespace heddle {

using TensorMap = std::map<std::string, at::Tensor>;
using Metadata = std::map<std::string, std::string>;

/// Reads CPU tensors from a file, from the index of a sharded model, or from a folder that holds `model.safetensors`
/// or else `model.safetensors.index.json`. A header that does not match its file is refused before any tensor is
/// allocated.
HEDDLE_API TensorMap load_safetensors(const std::filesystem::path& path);

HEDDLE_API Metadata load_safetensors_metadata(const std::filesystem::path& file);

/// Writes tensors from any device. The file appears whole or not at all.
HEDDLE_API void save_safetensors(const TensorMap& tensors, const std::filesystem::path& file,
                                 const Metadata& metadata = {});

/// Writes `model-0000i-of-0000n.safetensors` and their index into a folder, as Hugging Face does. They replace a
/// `model.safetensors` there.
HEDDLE_API void save_sharded_safetensors(const TensorMap& tensors, const std::filesystem::path& folder,
                                         int64_t max_shard_bytes);

}  // namespace heddle
