#pragma once

// Hugging Face's generation_config.json.

#include <heddle/models/generation_options.h>

#include <nlohmann/json.hpp>

namespace heddle::models {

/// Returns the generation_config.json that a config.json stands for in a folder without one. In a model with a
/// tower, the outer keys outrank those of the text model.
nlohmann::json generation_config_in(const nlohmann::json& config);

/// Returns the tokens of `eos_token_id`.
Tokens end_tokens_of(const nlohmann::json& generation_config);

/// Returns a generation_config.json that also stops at `tokens`.
nlohmann::json with_end_tokens(nlohmann::json generation_config, const Tokens& tokens);

/// Returns the options with which `transformers` generates at this temperature, where 0 is greedy. The file's own
/// temperature and its limits on the length are left out. Throws for a setting that is not implemented.
GenerationOptions read_generation_config(const nlohmann::json& generation_config, double temperature);

}  // namespace heddle::models
