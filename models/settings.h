#pragma once

// What the families' configs share: reading config.json, and binding settings to YAML.

#include <c10/util/Exception.h>
#include <heddle/autograd/mlp.h>
#include <heddle/models/model.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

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

/// Bounds one side of attention's window, which is unbounded while it is negative.
inline void limit_window(int64_t& side, int64_t keys) { side = side < 0 ? keys : std::min(side, keys); }

inline void check_size(yaml::Fields& fields, const std::string& key, int64_t value, int64_t limit = kMaxSize) {
  fields.check(value > 0 && value <= limit, key, "must be positive, and at most " + std::to_string(limit));
}

inline void describe_size(yaml::Fields& fields, const std::string& key, int64_t& value, int64_t limit = kMaxSize) {
  fields.optional(key, value);
  check_size(fields, key, value, limit);
}

inline void describe_rate(yaml::Fields& fields, const std::string& key, double& rate) {
  fields.optional(key, rate);
  fields.check(rate >= 0 && rate < 1, key, "must be in [0, 1)");
}

/// Binds `dropout`, and the key of the one place where a family may have another rate. That one is empty while it is
/// the same. A config that gives `dropout` alone means it for every place.
inline void describe_dropout(yaml::Fields& model, double& dropout, const std::string& key,
                             std::optional<double>& other) {
  describe_rate(model, "dropout", dropout);
  if (model.has("dropout") || other == dropout) other.reset();
  model.optional(key, other);
  model.check(other.value_or(0) >= 0 && other.value_or(0) < 1, key, "must be in [0, 1)");
  if (other == dropout) other.reset();
}

/// Returns the footprint of `layers` transformer blocks.
template <typename Options>
Footprint blocks_footprint(const Options& attention, int64_t layers, int64_t mlp_width) {
  const auto width = static_cast<double>(attention.embed_dim());
  const int64_t head_dim = attention.head_dim().value_or(attention.embed_dim() / attention.num_heads());
  const int64_t heads = attention.num_heads() + attention.num_kv_heads().value_or(attention.num_heads());
  // Q, K, V and the context have this many channels together with the MLP's two hidden tensors.
  const auto channels = static_cast<double>(2 * ((heads * head_dim) + mlp_width));
  return {.parameters = static_cast<double>(layers) * width * channels};
}

/// Binds the `attention` section of a model whose blocks add attention's output to their input.
template <typename Options>
void describe_attention(yaml::Fields& model, Options& options) {
  const bool causal = options.causal();
  model.section("attention", [&](yaml::Fields& fields) {
    describe(fields, options);
    fields.check(options.causal() == causal, "causal",
                 causal ? "must be true in a language model" : "must be false in an encoder");
    fields.check(options.output_projection(), "output_projection", "must be true in this model");
    fields.check(!options.memory_dim(), "memory_dim", "must be null in this model, which has no cross-attention");
    fields.check(!options.share_keys(), "share_keys", "must be null here; the family says which layers share keys");
    fields.check(!options.keys_from(), "keys_from", "must be null here; the family says which layers share keys");
    fields.check(!options.lora(), "lora", "must be null here; set model.lora");
  });
}

/// Returns `others`, and the key paths of the attention options that shape its weights.
inline std::vector<std::string> with_attention_shapes(std::vector<std::string> others) {
  for (const std::string key : {"embed_dim", "num_heads", "num_kv_heads", "head_dim", "bias", "output_bias",
                                "output_gate", "qk_norm", "qk_norm_across_heads", "keys_as_values"}) {
    others.push_back("attention." + key);
  }
  return others;
}

}  // namespace heddle::models
