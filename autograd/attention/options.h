#pragma once

// What becomes of SharedOptions: the settings of a call, and the keys of a module's YAML.

#include <heddle/autograd/attention_options.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/core/attention/call.h>
#include <heddle/core/yaml_fields.h>

namespace heddle::autograd {

/// Checks the options, and sets them in a call that has its query. It is the only way from options to a backend.
void add_options(const Checks& check, const SharedOptions& options, AttentionCall& call);

/// Binds the options of ScoreOptions to YAML keys of the same names.
void describe_scores(yaml::Fields& fields, SharedOptions& options);

/// Returns lengths as contiguous int32. Those that do not fit stay out of any tensor's range.
at::Tensor checked_lengths(const Checks& check, std::string_view name, const at::Tensor& lengths,
                           const at::Tensor& query);

}  // namespace heddle::autograd
