#pragma once

#include <heddle/examples/finetune/run/config.h>
#include <heddle/training/activation_budget.h>
#include <heddle/training/dry_run.h>

namespace heddle::finetune {

/// The bytes of one rank's tensors, whatever its batches.
struct StateBytes {
  int64_t weights = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;       ///< AdamW's moments, and what several ranks hold to exchange gradients
  int64_t largest_matrix = 0;  ///< a linear layer's weight in float32, which is how it may be loaded or saved
  int64_t largest_tensor = 0;  ///< any parameter in float32
  int64_t as_built = 0;        ///< the weights before a sharded optimizer rounds them

  [[nodiscard]] int64_t total() const { return weights + gradients + optimizer; }
};

/// The most bytes that one rank's tensors take at once, from loading to saving.
struct PeakBytes {
  int64_t eager = 0;
  int64_t with_graph = 0;
  ActivationSavings savings;
};

/// Takes a run's steps in a DryRun, on a model without weights and on its largest batch.
class Rehearsal {
 public:
  /// A tensor of more than `limit` bytes ends a rehearsal, with the peak so far.
  Rehearsal(const RunConfig& config, c10::DeviceType device, int64_t ranks, int64_t limit);

  [[nodiscard]] const StateBytes& state() const { return state_; }
  PeakBytes peak_under(const std::optional<ActivationBudgetOptions>& options);

 private:
  /// Returns the peak of `work`, which runs with the model's gradients as they are.
  int64_t peak_of(const std::function<void()>& work);
  void count_state(int64_t ranks);

  const TrainConfig& train_;
  c10::DeviceType device_;
  int64_t limit_;
  bool is_sharded_;
  DryRun dry_run_;
  StandIn stand_in_;
  StateBytes state_;
};

}  // namespace heddle::finetune
