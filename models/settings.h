#pragma once

// Reads single settings from a config.json, and refuses those that are of the wrong type or not implemented.

#include <c10/util/Exception.h>
#include <heddle/autograd/mlp.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace heddle::models {

/// Limits far above any model's sizes, which turn a slip of the finger into a message.
inline constexpr int64_t kMaxLayers = 1 << 12;
inline constexpr int64_t kMaxSize = 1 << 24;

/// Throws unless a config.json, where it has the key, has one of the `supported` values.
inline void require_setting(const nlohmann::json& config, const std::string& key, const nlohmann::json& supported) {
  TORCH_CHECK(!config.contains(key) || std::ranges::count(supported, config[key]) > 0, "the pretrained model's ", key,
              " is ", config[key].dump(), ", but this task takes ", supported.dump());
}

/// Reads a number from a config.json, unless it is absent or null there.
template <typename Number>
std::optional<Number> read_setting(const nlohmann::json& config, const std::string& key) {
  if (!config.contains(key) || config[key].is_null()) return std::nullopt;
  TORCH_CHECK(config[key].is_number(), "the pretrained model's ", key, " is ", config[key].dump(),
              ", but must be a number");
  return config[key].get<Number>();
}

/// Reads a size from 1 to `limit`, unless it is absent or null.
inline std::optional<int64_t> read_optional_size(const nlohmann::json& config, const std::string& key,
                                                 int64_t limit = kMaxSize) {
  const std::optional<double> size = read_setting<double>(config, key);
  if (!size) return std::nullopt;
  TORCH_CHECK(*size >= 1 && *size <= static_cast<double>(limit) && *size == std::floor(*size),
              "the pretrained model's ", key, " is ", config[key].dump(), ", but must be an integer from 1 to ", limit);
  return static_cast<int64_t>(*size);
}

inline int64_t read_size(const nlohmann::json& config, const std::string& key, int64_t otherwise,
                         int64_t limit = kMaxSize) {
  return read_optional_size(config, key, limit).value_or(otherwise);
}

/// Reads a size that may also be 0.
inline int64_t read_count(const nlohmann::json& config, const std::string& key, int64_t otherwise) {
  return read_setting<double>(config, key) == 0 ? 0 : read_size(config, key, otherwise);
}

inline double read_real(const nlohmann::json& config, const std::string& key, double otherwise) {
  return read_setting<double>(config, key).value_or(otherwise);
}

inline bool read_flag(const nlohmann::json& config, const std::string& key, bool otherwise) {
  require_setting(config, key, {true, false, nullptr});
  return config.contains(key) && !config[key].is_null() ? config[key].get<bool>() : otherwise;
}

inline Activation read_activation(const nlohmann::json& config, const std::string& key, Activation otherwise) {
  using enum Activation;
  const std::map<std::string, Activation> functions{
      {"gelu", kGelu}, {"gelu_new", kGeluTanh}, {"gelu_fast", kGeluTanh}, {"gelu_pytorch_tanh", kGeluTanh},
      {"relu", kRelu}, {"silu", kSilu},         {"swish", kSilu}};
  nlohmann::json names;
  for (const auto& [name, function] : functions) names.push_back(name);
  if (!config.contains(key) || config[key].is_null()) return otherwise;
  require_setting(config, key, names);
  return functions.at(config[key]);
}

inline nlohmann::json or_null(const auto& value) { return value ? nlohmann::json(*value) : nlohmann::json(); }

}  // namespace heddle::models
