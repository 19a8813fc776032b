#pragma once

// Runs python/heddle/data/prepare.py, which fetches a run's pretrained model and prepares its data.

#include <heddle/core/yaml.h>

#include <nlohmann/json.hpp>

namespace heddle::finetune {

/// The script has ended with this exit status, and has said why.
struct PreparationFailed : std::exception {
  static constexpr int kUnreachable = 3;  ///< the status when a download has failed

  explicit PreparationFailed(int exit_status) : status(exit_status) {}

  int status;
};

/// Runs the script on a request, and returns the folder that it prints. It throws as `prepare` does.
std::string run_preparation(const nlohmann::json& request);

/// Fetches the config.json of a model on the hub, and returns the config with a `data.prepared` that links to it. A
/// config whose model is at hand comes back as it is. It throws as `prepare` does.
yaml::Node with_hub_config(yaml::Node document);

/// Returns the folder with the data for a run's config, whatever its `data.prepared` says. `name` is as in `train`.
/// Throws PreparationFailed, yaml::Error, or std::runtime_error when the script cannot be started.
/// A model on the hub comes without its weights.
std::string prepare(yaml::Node document, const std::string& name);

/// Throws, as `prepare` does, if the run starts from an adapter whose folder has another tokenizer or chat template
/// than its base model's, with which the data is prepared.
void require_tokenizer_of_base(const yaml::Node& document);

/// Whether the weights of a run's pretrained model are yet to be fetched for its `data.prepared`.
bool lacks_weights(const yaml::Node& document);

/// Fetches those weights. It throws as `prepare` does.
void fetch_weights(const yaml::Node& document);

}  // namespace heddle::finetune
