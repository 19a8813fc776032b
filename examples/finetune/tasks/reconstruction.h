#pragma once

#include <heddle/examples/finetune/tasks/task.h>

#include <memory>

namespace heddle::finetune {

/// The task `autoencoder`: rebuilding images from a smaller code. `document` is the run's whole config.
std::unique_ptr<Task> make_reconstruction(const yaml::Node& document);

}  // namespace heddle::finetune
