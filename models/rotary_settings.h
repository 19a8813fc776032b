#pragma once

// Rotary positions, as a Hugging Face config.json has them.

#include <heddle/modules/rotary_embedding.h>

#include <nlohmann/json.hpp>

namespace heddle::models {

/// `parameters` is a `rope_parameters` or an older `rope_scaling`, which may be null. The `config` around it has
/// defaults for it. Keys that `transformers` ignores are ignored, as `partial_rotary_factor` is unless the family
/// `rotates_fraction`. Throws for a type that is not implemented.
RotaryOptions read_rope_parameters(nlohmann::json parameters, const nlohmann::json& config, double default_theta,
                                   bool rotates_fraction = false);

/// Reads the parameters of one type of layer, in a family that has some for each. `changes` is an older `rope_scaling`
/// that applies to this type, or null.
RotaryOptions read_rope_of_layers(nlohmann::json config, const std::string& layer_type, const nlohmann::json& changes,
                                  double default_theta);

nlohmann::json rope_parameters_of(const RotaryOptions& options, bool rotates_fraction = false);

}  // namespace heddle::models
