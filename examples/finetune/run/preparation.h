#pragma once

// Runs python/heddle/data/prepare.py, which fetches a run's pretrained model and prepares its data.

#include <heddle/core/yaml.h>

namespace heddle::finetune {

struct Preparation {
  int status = 0;  ///< the script's, which has said why if it is not 0
  std::string folder;
};

/// Takes a config with its defaults filled in. Throws std::runtime_error when the script cannot be started.
Preparation prepare(const yaml::Node& resolved);

}  // namespace heddle::finetune
