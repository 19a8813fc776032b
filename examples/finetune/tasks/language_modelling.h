#pragma once

#include <heddle/examples/finetune/tasks/task.h>

#include <memory>

namespace heddle::finetune {

/// Predicting the next token of a text, with GPT-2. `document` is the run's whole config.
std::unique_ptr<Task> make_language_modelling(const yaml::Node& document);

}  // namespace heddle::finetune
