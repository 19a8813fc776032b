#include <heddle/training/support/checkpoint_file.h>
#include <heddle/training/weights.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

namespace heddle::training {
namespace {

constexpr const char* kVersionKey = "heddle_checkpoint";
constexpr const char* kVersion = "3";
constexpr const char* kVersionOfAdamWAlone = "2";
constexpr const char* kVersionWithUncheckedTypes = "1";
constexpr const char* kChecksumKey = "checksum";

std::string type_and_shape(const at::Tensor& tensor) {
  std::string text(c10::getDtypeNames(tensor.scalar_type()).first);
  for (const int64_t size : tensor.sizes()) text += c10::str(" ", size);
  return text;
}

std::string checksum_of_file(const LazyTensors& tensors, const Metadata& metadata) {
  Checksum checksum;
  for (const auto& [name, tensor] : tensors) {
    checksum.add(name);
    checksum.add_tensor(tensor.read(), metadata.at(kVersionKey) != kVersionWithUncheckedTypes);
  }
  for (const auto& [key, value] : metadata) {
    if (key == kChecksumKey || key == "format") continue;
    checksum.add(key);
    checksum.add(value);
  }
  return std::to_string(checksum.sum());
}

// One of the parts of a key, which slashes separate, may be the name that an earlier release gave a model's tensor.
LazyTensors with_present_names(const LazyTensors& saved, const torch::nn::Module& model) {
  std::map<std::string, std::string> present;
  for (const auto& [name, tensor] : export_weights(model)) present[former_name(model, name)] = name;
  LazyTensors renamed;
  for (const auto& [key, tensor] : saved) {
    std::filesystem::path parts;
    for (const std::filesystem::path& part : std::filesystem::path(key)) {
      parts /= present.contains(part.string()) ? present.at(part.string()) : part.string();
    }
    renamed[parts.string()] = tensor;
  }
  return renamed;
}

// Version 1's checksum leaves out types and shapes, so they are compared with what `save_checkpoint` writes. This
// returns the name of a tensor that differs, if there is one. `load_weights` checks the shapes of the model's own.
std::optional<std::string> find_mistyped(const LazyTensors& tensors, const torch::nn::Module& model) {
  const TensorMap own = export_weights(model);
  const auto is_as_written = [&](const std::string& name, const at::Tensor& tensor) {
    const std::string path = name.substr(name.find('/') + 1);
    if (name.starts_with("model/")) {
      return !own.contains(path) || own.at(path).is_floating_point() == tensor.is_floating_point();
    }
    if (name.starts_with("random/")) return tensor.scalar_type() == at::kByte;
    if (name.starts_with("optimizer/") && !name.ends_with("/step")) {
      const auto parameter = tensors.find("model/" + path.substr(0, path.rfind('/')));
      return parameter == tensors.end() || type_and_shape(parameter->second.like) == type_and_shape(tensor);
    }
    return tensor.scalar_type() == (name == "scaler/factor" ? at::kDouble : at::kLong);
  };
  for (const auto& [name, tensor] : tensors) {
    if (!is_as_written(name, tensor.like)) return name;
  }
  return std::nullopt;
}

}  // namespace

void Checksum::add(std::string_view bytes) {
  for (size_t start = 0; start < bytes.size(); start += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + start, std::min(sizeof(word), bytes.size() - start));
    sum_ = std::rotl(sum_ ^ word, 29) * 0x9E3779B97F4A7C15U;
  }
}

void Checksum::add_tensor(const at::Tensor& tensor, bool with_type_and_shape) {
  if (with_type_and_shape) add(type_and_shape(tensor));
  add({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
}

void write_checkpoint(const LazyTensors& tensors, const std::filesystem::path& file, Metadata metadata) {
  metadata[kVersionKey] = kVersion;
  metadata[kChecksumKey] = checksum_of_file(tensors, metadata);
  stream_safetensors(tensors, file, metadata);
}

LazyTensors open_checkpoint(const std::filesystem::path& file, const Metadata& metadata,
                            const torch::nn::Module& model) {
  const auto fault = [&](const std::string& cause) { return std::runtime_error(file.string() + ": " + cause); };
  if (!metadata.contains(kVersionKey)) throw fault("it is no checkpoint; weights alone go through load_weights");
  const std::string& version = metadata.at(kVersionKey);
  if (version != kVersion && version != kVersionOfAdamWAlone && version != kVersionWithUncheckedTypes) {
    throw fault("its format is version " + version + ", but this release reads those up to " + kVersion);
  }
  LazyTensors tensors = open_safetensors(file);
  if (!metadata.contains(kChecksumKey) || metadata.at(kChecksumKey) != checksum_of_file(tensors, metadata)) {
    throw fault("it is damaged: its contents do not match its checksum");
  }
  if (version != kVersion) tensors = with_present_names(tensors, model);
  if (const auto name = version == kVersionWithUncheckedTypes ? find_mistyped(tensors, model) : std::nullopt) {
    throw fault("it is damaged: its header has a wrong type or shape for " + *name);
  }
  return tensors;
}

}  // namespace heddle::training
