#pragma once

#include <heddle/core/api.h>
#include <heddle/training/loss_scaler.h>
#include <torch/optim/adamw.h>

#include <vector>

namespace heddle {

/// torch::optim::AdamW, with its options, state and serialization, in one pass over the parameters. A parameter without
/// a gradient is skipped, and a tied one that is listed twice is updated once. Parameters should be float32, since 16
/// bits lose small updates.
class HEDDLE_API FusedAdamW : public torch::optim::AdamW {
 public:
  using AdamW::AdamW;

  at::Tensor step(LossClosure closure = nullptr) override;

  /// Does what `heddle::clip_and_step` does, but clips inside the update's kernel, so the gradients are not modified.
  /// A subclass of your own is clipped as any other optimizer is, and then takes its own `step`.
  at::Tensor clip_and_step(double max_norm, LossScaler* scaler = nullptr);

 private:
  /// Hooks for an optimizer that holds only a part of each parameter.
  virtual void before_step() {}
  [[nodiscard]] virtual at::Tensor whole_norm(const at::Tensor& own) const { return own; }
  virtual void after_step() {}
};

/// Clips the gradients of any optimizer's parameters to a joint L2 norm of `max_norm`, and takes its step. Returns the
/// norm before clipping, without waiting for the GPU. With a `scaler` it does wait: it first divides the gradients by
/// the scaler's factor, updates the scaler, and skips the step if a gradient is not finite.
HEDDLE_API at::Tensor clip_and_step(torch::optim::Optimizer& optimizer, double max_norm, LossScaler* scaler = nullptr);

/// Scales the gradients so that their joint L2 norm is at most `max_norm`. Returns the norm before clipping, as a
/// tensor on their device: nothing waits for the GPU.
HEDDLE_API at::Tensor clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm);

/// A learning rate that warms up linearly to `peak`, and then decays to `floor` at the last step.
struct HEDDLE_API WarmupSchedule {
  enum class Decay : uint8_t { kCosine, kLinear, kNone };

  double peak = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  double floor = 0;
  Decay decay = Decay::kCosine;

  /// The learning rate of a step, counted from 0.
  [[nodiscard]] double rate(int64_t step) const;
  /// Sets `rate(step)` in the optimizer's first parameter group, and scales the other groups' rates by the same factor.
  /// A group whose rate is 0, while another group's is not, stays at 0 and does not count as the first.
  void apply(torch::optim::Optimizer& optimizer, int64_t step) const;
};

}  // namespace heddle
