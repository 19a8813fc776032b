#pragma once

// Modules from YAML and back. An invalid config throws yaml::Error with the file and the line.

#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/block_layer.h>
#include <torch/nn/modules/container/any.h>

#include <optional>

namespace heddle {

/// Builds the module that the map's `type` names. The other keys are its options.
HEDDLE_API torch::nn::AnyModule make_module(const yaml::Node& config);

/// Reads a module's options from a YAML map, in which `type` may be left out.
template <typename Options>
Options options_from_yaml(const yaml::Node& config) {
  Options options;
  yaml::read(config, [&](yaml::Fields& fields) { describe(fields, options); });
  return options;
}

/// Returns a YAML map with the module's `type` and every option.
template <typename Options>
yaml::Node to_yaml(Options options) {
  return yaml::write([&](yaml::Fields& fields) { describe(fields, options); });
}

namespace modules {

/// A module's entry in the registry of YAML types. `add_yaml_module` fills it in.
struct YamlModule {
  torch::nn::AnyModule (*make)(const yaml::Node& config) = nullptr;
  BlockSlot (*default_slot)() = nullptr;  ///< null unless the module is a BlockLayer
};

HEDDLE_API void add_yaml_module(const std::string& type, const YamlModule& module);

}  // namespace modules

/// Registers a module as a YAML `type`, for `make_module` and, if it is a BlockLayer, for a TransformerBlock's slots.
/// The module must have a `forward`, and a member `options` whose `kType` is the type's name. Throws c10::ValueError if
/// the name is taken. It returns true, so that a constant in the module's source file can call it before any config is
/// read:
///
///   const bool kExampleIsInYaml = heddle::add_yaml_module<ExampleImpl>();
template <typename Module>
bool add_yaml_module() {
  using Options = decltype(Module::options);
  modules::YamlModule module{[](const yaml::Node& config) {
    return torch::nn::AnyModule(std::make_shared<Module>(options_from_yaml<Options>(config)));
  }};
  if constexpr (std::is_base_of_v<BlockLayer, Module>) module.default_slot = [] { return BlockSlot(Options()); };
  modules::add_yaml_module(Options::kType, module);
  return true;
}

}  // namespace heddle
