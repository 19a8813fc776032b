#pragma once

// A saved config.json has the key `heddle` beside Hugging Face's. Under it, `model` has the settings that the rest of
// the file cannot express. Where those change what the model computes, the file is sealed: other programs refuse its
// folder, since they would compute another function from it.

#include <heddle/core/yaml.h>

#include <filesystem>
#include <nlohmann/json.hpp>

namespace heddle::models {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kOwnKey = "heddle";

/// Reads a config.json, without its seal, or another of a model's JSON files. Throws an error that names the file,
/// unless it holds a JSON object.
nlohmann::json read_config_file(const std::filesystem::path& file);

/// Reads the config.json of a model's folder. A model that release 0.1 saved has no key `heddle`, and gets one from its
/// run.
nlohmann::json read_model_config(const std::filesystem::path& folder);

/// Changes a config.json so that only `read_config_file` gives its family back.
void seal(nlohmann::json& config);

/// Converts YAML to JSON. Numbers and switches keep their types unless `all_text`.
nlohmann::json as_json(const yaml::Node& node, bool all_text = false);

}  // namespace heddle::models
