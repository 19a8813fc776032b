#pragma once

// Rotary positions, as a Hugging Face config.json has them.

#include <heddle/modules/rotary_embedding.h>

#include <nlohmann/json.hpp>

namespace heddle::models {

/// `parameters` is a `rope_parameters` or an older `rope_scaling`, which may be null. The `config` around it has
/// defaults for it. Keys that `transformers` ignores are ignored. Throws for a type that is not implemented.
RotaryOptions read_rotary(nlohmann::json parameters, const nlohmann::json& config, double default_theta);

/// Returns a `rope_parameters`.
nlohmann::json rotary_to_json(const RotaryOptions& options);

}  // namespace heddle::models
