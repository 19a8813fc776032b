#pragma once

#include <heddle/autograd/attention_options.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/core/attention/call.h>
#include <heddle/core/yaml_fields.h>

namespace heddle::autograd {

/// Checks `score`, `keep` and the tensors that they may name, and puts them in the call.
void add_expressions(const Checks& check, const SharedOptions& options, AttentionCall& call);

/// Binds the two to YAML keys. Their tensors are not known yet, so it checks all but the names.
void describe_expressions(yaml::Fields& fields, SharedOptions& options);

}  // namespace heddle::autograd
