#pragma once

#include <heddle/examples/finetune/run/config.h>

namespace heddle::finetune {

/// Evaluates, trains, evaluates again and saves, as one of the ranks that the environment describes. `name` names the
/// output folder when the config does not. Returns the program's exit status.
int train(RunConfig& config, const std::string& name);

}  // namespace heddle::finetune
