#pragma once

#include <heddle/examples/finetune/tasks/task.h>

#include <memory>

namespace heddle::finetune {

/// Labelling texts, with a pretrained BERT. `document` is the run's whole config.
std::unique_ptr<Task> make_classification(const yaml::Node& document);

}  // namespace heddle::finetune
