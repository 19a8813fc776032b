#pragma once

// What the modules' options share. A module's `describe` is the one list of its keys and rules: it also checks options
// that were set in code, and prints them.

#include <heddle/autograd/norm.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/attention_options.h>

#include <iosfwd>
#include <string>

namespace heddle::modules {

/// The `type` key, which may be left out.
void describe_type(yaml::Fields& fields, const char* type);

/// A size in [1, 2^24], which is required unless it already has a value.
void describe_size(yaml::Fields& fields, const std::string& key, int64_t& size);
void describe_size(yaml::Fields& fields, const std::string& key, std::optional<int64_t>& size);

/// `embed_dim`, `num_heads`, the number of key heads under the key `groups_key`, and `head_dim`.
void describe_heads(yaml::Fields& fields, int64_t& embed_dim, int64_t& num_heads, const std::string& groups_key,
                    std::optional<int64_t>& groups, std::optional<int64_t>& head_dim);

/// `dropout`, and `keep_prob` as another way to give it.
void describe_dropout(yaml::Fields& fields, double& dropout);

/// `norm_type` and `eps`.
void describe_norm(yaml::Fields& fields, NormType& type, double& eps);

/// The keys of ModuleOptions.
void describe_shared(yaml::Fields& fields, SharedOptions& options);

/// Returns the options of the function that a module calls, in its present mode.
template <typename Options>
Options call_options(const auto& module) {
  return Options().shared(module.options.shared()).dropout_p(module.is_training() ? module.options.dropout() : 0.0);
}

/// Throws c10::ValueError for the first rule that the described values break.
void validate(const char* type, const yaml::Description& describe);

/// As "heddle::Type(key=value, ...)", without the keys that are not set. A nested map shows as its `type`.
void print(std::ostream& stream, const char* type, const yaml::Description& describe);

template <typename Options>
void validate(Options options) {
  validate(Options::kType, [&](yaml::Fields& fields) { describe(fields, options); });
}

template <typename Options>
void print(std::ostream& stream, Options options) {
  print(stream, Options::kType, [&](yaml::Fields& fields) { describe(fields, options); });
}

}  // namespace heddle::modules
