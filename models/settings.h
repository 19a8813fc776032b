#pragma once

// What the families' configs share: reading config.json, and binding settings to YAML.

#include <c10/util/Exception.h>
#include <heddle/core/yaml_fields.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace heddle::models {

/// Throws unless a config.json, where it has the key, has one of the `supported` values.
inline void require_setting(const nlohmann::json& config, const std::string& key, const nlohmann::json& supported) {
  TORCH_CHECK(!config.contains(key) || std::ranges::count(supported, config[key]) > 0, "the pretrained model's ", key,
              " is ", config[key].dump(), ", but this task takes ", supported.dump());
}

inline void describe_size(yaml::Fields& fields, const std::string& key, int64_t& value) {
  fields.optional(key, value);
  fields.check(value > 0, key, "must be positive");
}

inline void describe_rate(yaml::Fields& fields, const std::string& key, double& value) {
  fields.optional(key, value);
  fields.check(value >= 0 && value < 1, key, "must be in [0, 1)");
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
  });
}

/// Returns `others`, and the key paths of the attention options that shape its weights.
inline std::vector<std::string> with_attention_shapes(std::vector<std::string> others) {
  for (const std::string key : {"embed_dim", "num_heads", "num_kv_heads", "head_dim", "bias"}) {
    others.push_back("attention." + key);
  }
  return others;
}

}  // namespace heddle::models
