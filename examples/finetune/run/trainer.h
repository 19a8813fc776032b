#pragma once

#include <heddle/examples/finetune/run/memory.h>
#include <heddle/heddle.h>

namespace heddle::finetune {

inline constexpr const char* kGradientNorm = "gradient_norm";

/// One rank's model and optimizer, and how they take a step.
class Trainer {
 public:
  /// `checkpoint` is the file that will be loaded, or empty, and `resumed` is what that notes about its data.
  Trainer(RunConfig& config, Ranks ranks, const MemoryPlan& plan, const std::filesystem::path& checkpoint,
          const DataNotes& resumed);

  /// Returns the loss and the task's metrics over all ranks, and the metric kGradientNorm. It waits for the GPU only
  /// in float16. Adds the size of the items to `units`, taking the other ranks' to be as large as its own.
  StepResult take_step(int64_t& units);

  /// Runs `action` on the model as it is served, in the memory that training has used.
  template <typename Action>
  auto in_eval_mode(const Action& action) {
    optimizer_->zero_grad();
    if (captured_) captured_->release();
    const torch::NoGradGuard no_grad;
    const AutocastGuard autocast(ranks_.device().type(), type_);
    const auto in_pieces = budget_guard();
    model_.eval();
    return action();
  }

  /// Returns the text that `action` makes in eval mode, or a note if the GPU has no room for that.
  std::string sample(const std::function<std::string()>& action);

  /// Every rank calls this, and rank 0 runs `action` while the model has its float32 master weights. Those of a sharded
  /// optimizer are then on the host.
  void with_master_weights(const std::function<void()>& action);

  /// Runs `action` with `train.freeze` undone. Under LoRA, all that then requires no gradient is the base model's, and
  /// only that may be left out of what is saved.
  void with_freeze_undone(const std::function<void()>& action);

  [[nodiscard]] double learning_rate(int64_t step) const { return schedule().rate(step); }
  /// Returns the passes over the data that the run has made after a step, which is the present one or a recent one.
  [[nodiscard]] double epoch_after(int64_t step) const;
  /// Returns the step at which the run will have made that many passes, from where it is now.
  [[nodiscard]] int64_t last_step_of(double epochs) const;
  /// Under loss scaling, a step whose gradient overflows is skipped, and is no fault.
  [[nodiscard]] bool scales_loss() const { return type_ == torch::kHalf; }
  [[nodiscard]] TrainingState state() {
    return {model_, *optimizer_, scales_loss() ? &scaler_ : nullptr, ranks_, /*omits_frozen=*/model_.lora.has_value()};
  }
  [[nodiscard]] const models::Model& model() const { return model_; }

  Progress progress;

 private:
  [[nodiscard]] WarmupSchedule schedule() const;
  /// The items that a step takes, on all ranks together.
  [[nodiscard]] int64_t items_per_step() const;
  /// Returns null where every activation is saved.
  [[nodiscard]] std::unique_ptr<ActivationBudget::Guard> budget_guard();
  [[nodiscard]] StepResult loss_of(const Batch& batch);
  /// Adds the gradients of `factor` times a micro-batch's loss. The last of a step also averages over the ranks.
  StepResult backward(const Batch& batch, double factor, bool is_last);

  const TrainConfig& train_;
  Task& task_;
  Ranks ranks_;
  torch::ScalarType type_;
  models::Model& model_;
  std::vector<torch::Tensor> frozen_by_config_;  ///< the parameters that only `train.freeze` freezes
  std::optional<DataParallel> parallel_;         ///< empty when the optimizer is sharded
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  ShardedAdamW* sharded_ = nullptr;
  LossScaler scaler_;
  std::optional<ActivationBudget> budget_;
  std::optional<CapturedStep> captured_;
};

}  // namespace heddle::finetune
