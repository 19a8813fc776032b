#pragma once

// Writes a whole model as a folder in Hugging Face's format.

#include <heddle/models/model.h>
#include <heddle/models/text_files.h>

#include <filesystem>

namespace heddle::models {

inline constexpr const char* kWeightsFile = "model.safetensors";

/// Returns the tensors of the pretrained model's checkpoint, with the adapters merged into them. Each is made on the
/// host when it is read. Where a frozen weight is a rounded or quantized copy, the pretrained one is read again. Sums
/// are taken in float32, and then rounded to `type`, or without one to each tensor's pretrained type. A tower's tensors
/// stay as they are. Reading throws if a weight overflows float16.
LazyTensors merged_weights(const Model& model, std::optional<at::ScalarType> type = at::kFloat);

/// What a saved model has beside its weights and its settings.
struct ModelFiles {
  nlohmann::json source;  ///< the config.json that the model was made from
  TextFiles text_files;
  nlohmann::json additions = nlohmann::json::object();  ///< further keys for the text model's config.json
};

/// Writes the `merged_weights`, the text files, and a config.json that is the source's with the settings of `config` on
/// top. Returns the settings that Hugging Face's model lacks. If there are any, the folder is sealed (config_file.h).
nlohmann::json save_model(const Model& model, Config& config, const ModelFiles& files,
                          std::optional<at::ScalarType> type, const std::filesystem::path& folder);

}  // namespace heddle::models
