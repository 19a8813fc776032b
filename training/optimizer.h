#pragma once

#include <heddle/core/api.h>
#include <heddle/training/loss_scaler.h>
#include <torch/optim/adamw.h>

#include <vector>

namespace heddle {

/// torch::optim::AdamW, with its options, state and serialization, in one pass over the parameters. Those without a
/// gradient are skipped, and a tied one that is listed twice takes one step. Keep them in float32: 16 bits lose small
/// updates.
class HEDDLE_API FusedAdamW : public torch::optim::AdamW {
 public:
  using AdamW::AdamW;

  at::Tensor step(LossClosure closure = nullptr) override;

  /// Takes a step on gradients that are clipped to a joint L2 norm of `max_norm` on their way in, and stay as they are.
  /// Returns the norm from before, without waiting for the GPU. With a `scaler` it does wait: it also divides them by
  /// the scaler's factor, and skips the step if they are not finite.
  at::Tensor clip_and_step(double max_norm, LossScaler* scaler = nullptr);

  /// From now on each step also writes a copy of the float32 parameters in `type`, which Heddle's layers read under
  /// autocast in place of a cast. kFloat ends that. They notice any other change of a parameter that autograd would,
  /// but none through `.data()`, after which this must be called again.
  void keep_narrow_copies(at::ScalarType type);

 private:
  /// These are for an optimizer that holds only a part of each parameter.
  virtual void before_step() const {}
  [[nodiscard]] virtual at::Tensor whole_norm(const at::Tensor& own) const { return own; }
  virtual void after_step() {}
};

/// Scales the gradients so that their joint L2 norm is at most `max_norm`. Returns the norm from before, as a tensor on
/// their device: nothing waits for the GPU.
HEDDLE_API at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm);

/// A linear warm-up to `peak`, then a decay to `floor` at the last step.
struct HEDDLE_API WarmupSchedule {
  enum class Decay : uint8_t { kCosine, kLinear, kNone };

  double peak = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  double floor = 0;
  Decay decay = Decay::kCosine;

  /// The learning rate of a step, counted from 0.
  [[nodiscard]] double rate(int64_t step) const;
  /// Sets that rate in the optimizer's first parameter group, and scales the other groups' rates by the same factor.
  /// A group whose rate is 0 beside others stays at 0, and does not count as the first.
  void apply(torch::optim::Optimizer& optimizer, int64_t step) const;
};

}  // namespace heddle
