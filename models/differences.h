#pragma once

// Compares a model's settings with those that a config.json expresses. The results are parts of a `model` section.

#include <heddle/models/model.h>

namespace heddle::models {

/// Returns the settings whose values `to_json` cannot express.
nlohmann::json settings_beyond_json(Config& config);

/// Returns the settings by which `config` computes another function than the model that `transformers` makes from the
/// config.json `theirs`, given the same weights and in evaluation mode.
nlohmann::json settings_that_differ(Config& config, nlohmann::json theirs);

}  // namespace heddle::models
