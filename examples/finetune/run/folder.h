#pragma once

#include <heddle/examples/finetune/run/config.h>
#include <heddle/examples/finetune/run/replacement.h>

#include <optional>
#include <vector>

namespace heddle::finetune {

/// A run's output folder, which no other run can take while this lives. It may also hold the user's own files, and
/// those are never changed.
class RunFolder {
 public:
  /// `train.output_dir`, or a numbered folder in runs/ after `name`: a new one, or the latest to resume. Throws if it
  /// holds a run that is neither to be resumed nor to be overwritten, or someone else's file under one of a run's
  /// names. It changes nothing in there yet.
  RunFolder(const TrainConfig& train, const std::string& name);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  /// Returns the checkpoint that such a run would resume from, without taking the folder.
  static std::optional<std::filesystem::path> checkpoint_to_resume(const TrainConfig& train, const std::string& name);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path checkpoint_at(int64_t step) const;
  /// The list runs from the oldest to the latest.
  [[nodiscard]] std::vector<std::filesystem::path> checkpoints() const;

  /// Removes all checkpoints but the `count` latest and that of `best_step`, and those that a killed run left half
  /// written.
  void prune_checkpoints(int64_t count, int64_t best_step = -1) const;
  [[nodiscard]] bool has_as_model(const std::filesystem::path& folder) const;
  /// Whether `weights` are this folder's adapter or one of its checkpoints.
  [[nodiscard]] bool has_as_tuned_weights(const std::filesystem::path& weights) const;
  /// Removes what an earlier run has written. Its model stays if it is `origin`, from which this run starts.
  void remove_earlier_run(const std::optional<std::filesystem::path>& origin) const;

  /// Writes `config.yaml`, or `config.resolved.yaml` if the former is the user's own.
  void write_config(const std::string& text) const;
  /// Has `save` write a model into a folder aside, and only then replaces the run's model with it. `scores` is the
  /// model's line of `held_out.jsonl`.
  void write_model(const std::string& scores, const FillFolder& save) const;
  void write_adapter(const std::string& scores, const FillFolder& save) const;
  /// Writes the adapter of a run that does not merge. The run's model stays if it was merged from the same weights, or
  /// is `origin`, from which this run starts. Any other model is removed, and the run says so.
  void write_adapter_alone(const std::string& scores, const FillFolder& save,
                           const std::optional<std::filesystem::path>& origin) const;

 private:
  std::filesystem::path path_;
  std::filesystem::path config_file_;
  int lock_ = -1;
};

}  // namespace heddle::finetune
