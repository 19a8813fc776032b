#pragma once

#include <heddle/modules/fused_attention.h>

namespace heddle::modules {

/// Makes the submodules and the parameters that the options ask for, and registers them with `owner`, the module whose
/// `members` they are. `module_type` names it in errors.
void register_members(torch::nn::Module& owner, AttentionMembers& members, const ProjectionSettings& options,
                      const char* module_type);

}  // namespace heddle::modules
