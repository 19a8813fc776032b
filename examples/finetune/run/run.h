#pragma once

#include <heddle/examples/finetune/run/config.h>

namespace heddle::finetune {

/// Makes those of a run's checks of its config and its data that need no weights. It changes no file. The data is left
/// out unless `is_prepared`.
void check_without_weights(RunConfig& config, int64_t ranks, const std::string& name, bool is_prepared);

/// Evaluates, trains, evaluates again and saves, as one of the ranks that the environment describes. `name` names the
/// output folder when the config does not. Returns the program's exit status.
int train(RunConfig& config, const std::string& name);

}  // namespace heddle::finetune
