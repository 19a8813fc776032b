#pragma once

#include <heddle/examples/finetune/run_config.h>

namespace heddle::finetune {

/// Evaluates, trains, evaluates again and saves. `name` names the output folder when the config does not.
void train(RunConfig& config, const std::string& name);

}  // namespace heddle::finetune
