#pragma once

// Reads single keys of a run's config, before or beside its description.

#include <heddle/core/yaml_fields.h>
#include <heddle/models/config_file.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace heddle::finetune {

using models::as_json;

/// Returns the value at a key path such as "data.path", or null if there is no such key.
const yaml::Node* find_key(const yaml::Node& document, const std::string& key_path);

/// Returns the text at a key path, unless that is absent or null.
std::optional<std::string> text_at(const yaml::Node& document, const std::string& key_path);

/// `text_at` for the name of a file, in which a leading `~` or `~user` stands for a home folder. A shell leaves
/// that alone after `key.path=`.
std::optional<std::string> path_at(const yaml::Node& document, const std::string& key_path);

/// Sets the value at a key path, and makes the maps on the way.
void set_key(yaml::Node& document, const std::string& key_path, const yaml::Node& value);

/// Binds an optional key whose value is the name of a file, as `path_at` reads it.
void describe_path(yaml::Fields& fields, const std::string& key, std::optional<std::string>& path);

/// `read_text` and `read_json` throw an error that names the file.
std::string read_text(const std::filesystem::path& file);
nlohmann::json read_json(const std::filesystem::path& file);

}  // namespace heddle::finetune
