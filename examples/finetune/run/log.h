#pragma once

#include <heddle/examples/finetune/tasks/task.h>
#include <heddle/training/loss_plot.h>

#include <chrono>
#include <vector>

namespace heddle::finetune {

struct StepRecord {
  int64_t step;  ///< counted from 1
  double epoch;  ///< the passes over the data after the step
  double loss;
  Scores metrics;  ///< the gradient's norm, and the task's own
  double learning_rate;
};

/// Reports a run: to the terminal, to `metrics.jsonl` (a line a step), to `held_out.jsonl` and to `loss.svg`.
class RunLog {
 public:
  /// Cuts the files off after `first_step`, where a resumed run goes on.
  RunLog(std::filesystem::path folder, int64_t first_step, int64_t total_steps, std::string unit);

  void record_steps(const std::vector<StepRecord>& records, int64_t units, std::chrono::duration<double> elapsed);
  /// Returns the line that it adds to `held_out.jsonl`.
  std::string record_scores(int64_t step, const Scores& scores);

  /// Announces that an earlier step's weights are saved, and returns their scores as a line of JSON. `last` is the last
  /// step's line, which ties them to the run's end.
  static std::string record_best(int64_t step, const Scores& scores, const std::string& last);

  void plot() const;

 private:
  /// Drops a file's lines of later steps, and returns the losses of the rest.
  [[nodiscard]] std::vector<LossPoint> truncate_after(const char* file, int64_t last_step) const;
  void append(const char* file, const std::string& lines) const;

  std::filesystem::path folder_;
  int64_t total_steps_;
  std::string unit_;
  std::vector<LossPoint> training_;
  std::vector<LossPoint> held_out_;
};

}  // namespace heddle::finetune
