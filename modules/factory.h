#pragma once

// Modules from YAML and back. A fault throws yaml::Error with the file and the line.

#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <torch/nn/modules/container/any.h>

namespace heddle {

/// The module that the map's `type` names, with the other keys for its options.
HEDDLE_API torch::nn::AnyModule make_module(const yaml::Node& config);

/// `type` may be left out.
template <typename Options>
Options options_from_yaml(const yaml::Node& config) {
  Options options;
  yaml::read(config, [&](yaml::Fields& fields) { describe(fields, options); });
  return options;
}

/// `type` and every option.
template <typename Options>
yaml::Node to_yaml(Options options) {
  return yaml::write([&](yaml::Fields& fields) { describe(fields, options); });
}

}  // namespace heddle
