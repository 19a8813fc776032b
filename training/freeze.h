#pragma once

#include <heddle/core/api.h>

#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace heddle {

/// Stops training the parameters, and the submodules, whose names match a pattern, such as "tokens", "blocks.[0-3]" or
/// "*.bias". The patterns are shell globs. Throws c10::ValueError, and freezes nothing, when one of them matches no
/// name.
HEDDLE_API void freeze(torch::nn::Module& module, const std::vector<std::string>& patterns);

}  // namespace heddle
