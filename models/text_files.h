#pragma once

// The files of a model's folder that say how its text is tokenized and generated, and how its towers' inputs are
// prepared.

#include <array>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace heddle::models {

/// The files' texts, by their paths within the folder.
using TextFiles = std::map<std::string, std::string>;

inline constexpr std::array kTokenizerSettingsFiles{"tokenizer_config.json", "special_tokens_map.json",
                                                    "chat_template.jinja", "chat_template.json"};
inline constexpr const char* kGenerationConfigFile = "generation_config.json";
inline constexpr const char* kAddedTokensFile = "added_tokens.json";
inline constexpr const char* kTemplatesFolder = "additional_chat_templates";

/// Returns the name of each text file that a model may have, and that of the templates' folder.
std::vector<const char*> text_file_names();

TextFiles read_text_files(const std::filesystem::path& folder);

}  // namespace heddle::models
