#pragma once

#include <heddle/examples/finetune/run/config.h>

#include <vector>

namespace heddle::finetune {

/// A run's output folder, which no other run can take while this lives.
class RunFolder {
 public:
  /// `train.output_dir`, or a numbered folder in runs/ after `name`: a new one, or the latest to resume. Throws if it
  /// holds a run that is neither to be resumed nor to be overwritten. It changes nothing in there yet.
  RunFolder(const TrainConfig& train, const std::string& name);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path checkpoint_at(int64_t step) const;
  /// From the oldest to the latest.
  [[nodiscard]] std::vector<std::filesystem::path> checkpoints() const;

  /// Removes all checkpoints but the `kept` latest, and those that a killed run left half written.
  void prune_checkpoints(int64_t kept) const;

 private:
  std::filesystem::path path_;
  int lock_ = -1;
};

}  // namespace heddle::finetune
