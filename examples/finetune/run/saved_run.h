#pragma once

// Reads what a run has left in its folder, without taking the folder or changing anything in it.

#include <heddle/core/yaml.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace heddle::finetune {

/// The names in a run's folder.
namespace saved {
inline constexpr const char* kConfig = "config.yaml";
inline constexpr const char* kConfigBesideTheUsers = "config.resolved.yaml";
inline constexpr const char* kMetrics = "metrics.jsonl";
inline constexpr const char* kHeldOut = "held_out.jsonl";
inline constexpr const char* kCheckpoints = "checkpoints";
inline constexpr const char* kAdapter = "adapter";
inline constexpr const char* kModel = "model";
/// A file in the model's and the adapter's folder, with their line of kHeldOut. It ties them to a step of a run.
inline constexpr const char* kModelScores = "held_out.json";
/// A file in a classifier's adapter, with the labels of its head's rows.
inline constexpr const char* kClasses = "classes.json";
}  // namespace saved

using NumberedPaths = std::map<int64_t, std::filesystem::path>;

/// Returns the entries of a folder that are named `prefix`, a number and `suffix`.
NumberedPaths numbered_entries(const std::filesystem::path& folder, const std::string& prefix,
                               const std::string& suffix);

/// Returns a run's checkpoints by their steps.
NumberedPaths checkpoints_of(const std::filesystem::path& run);

/// Returns the folders in runs/ of the config `name`, by their numbers.
NumberedPaths runs_of(const std::string& name);

/// Returns the latest of those runs that has this config's data and starting weights, if a later one has others.
std::optional<std::filesystem::path> earlier_run_of(const yaml::Node& document, const std::string& name);

bool holds_a_run(const std::filesystem::path& folder);

/// Returns the file with the resolved config of a folder's run.
std::filesystem::path config_file_of(const std::filesystem::path& run);

/// Whether a file is a config as a run wrote it, though its values may have been edited.
bool is_written_by_a_run(const std::filesystem::path& config);

/// Returns the folder of the run that saved a config, if the file still lies there. It may have been edited in any way.
std::optional<std::filesystem::path> run_of_config(const std::filesystem::path& config);

/// Returns the config of a run's latest checkpoint, which is null if there is none that can be read.
yaml::Node config_of_latest_checkpoint(const std::filesystem::path& run);

/// Returns the folder of a run's saved model, or else that of its adapter, if it has either.
std::optional<std::filesystem::path> result_of(const std::filesystem::path& run);

/// Throws if a run has trained on since it saved that result.
void require_latest_model(const std::filesystem::path& run);

}  // namespace heddle::finetune
