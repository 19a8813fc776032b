#pragma once

// Binds the settings that the families share to the keys of a run's `model` section.

#include <heddle/core/yaml_fields.h>
#include <heddle/models/settings.h>

#include <optional>
#include <string>
#include <vector>

namespace heddle::models {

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
