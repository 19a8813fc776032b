#pragma once

// The families of models, by the `model_type` of their config.json. This is the one list of what is supported.

#include <heddle/models/config_file.h>
#include <heddle/models/model.h>

namespace heddle::models {

/// Reads a config.json, with any settings under its key `heddle`, as a LanguageModelConfig, a ClassifierConfig, an
/// AutoencoderConfig or any Config. An empty object gives the defaults of that kind's first family. Throws for a family
/// or a setting that is not implemented, and for a size past its limit.
template <typename Kind>
std::unique_ptr<Kind> read_config(const nlohmann::json& given);

/// Returns the `model_type` of each family of a kind.
template <typename Kind>
std::vector<std::string> families_of();

/// The `model` section for these settings, and for the defaults of their family.
yaml::Node settings_of(Config& config);
yaml::Node default_settings_of(const Config& config);

// Each family's file defines one of these.
std::unique_ptr<Config> read_gpt2_config(const nlohmann::json& json);
std::unique_ptr<Config> read_llama_config(const nlohmann::json& json);
std::unique_ptr<Config> read_qwen_config(const nlohmann::json& json);
std::unique_ptr<Config> read_qwen3_5_config(const nlohmann::json& json);
std::unique_ptr<Config> read_gemma_config(const nlohmann::json& json);
std::unique_ptr<Config> read_gemma4_config(const nlohmann::json& json);
std::unique_ptr<Config> read_smollm3_config(const nlohmann::json& json);
std::unique_ptr<Config> read_phi3_config(const nlohmann::json& json);
std::unique_ptr<Config> read_olmo3_config(const nlohmann::json& json);
std::unique_ptr<Config> read_bert_config(const nlohmann::json& json);
std::unique_ptr<Config> read_modernbert_config(const nlohmann::json& json);
std::unique_ptr<Config> read_conv_autoencoder_config(const nlohmann::json& json);

}  // namespace heddle::models
