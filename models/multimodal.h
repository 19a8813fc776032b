#pragma once

// The config.json of a model that has a vision or an audio tower beside its text model. The text model's family reads
// and writes its own settings, and knows nothing of the rest. checkpoint_form.h does the same for the weights.

#include <nlohmann/json.hpp>
#include <string_view>

namespace heddle::models {

/// Returns the config.json that the text model would have alone. That of any other model is returned as it is.
nlohmann::json text_config_of(const nlohmann::json& config);

/// Reverses `text_config_of`: it returns `config` with `text` for its text model's settings.
nlohmann::json with_text_config(nlohmann::json config, nlohmann::json text);

/// Returns the start of the text model's module names, in the model that AutoModelForCausalLM makes of a config.json.
std::string_view text_prefix_of(const nlohmann::json& config);

}  // namespace heddle::models
