#pragma once

#include <heddle/core/api.h>
#include <heddle/training/batch.h>

#include <functional>
#include <memory>
#include <vector>

namespace torch::nn {
class Module;
}

namespace heddle {

/// Runs a training step's forward and backward passes from a CUDA graph, so that the host no longer launches each
/// kernel. Dropout is fresh in every replay. The optimizer and its schedule stay outside the graph, so any optimizer
/// works.
///
///   CapturedStep step(*model, [&](const Batch& batch) { return loss_of(batch["tokens"]); });
///   optimizer.zero_grad();
///   for (const Batch& batch : micro_batches) step.backward(batch, 1.0 / micro_batches.size());
///   optimizer.step();
///
/// Each shape of a batch has up to two graphs: one writes new gradients, and one adds to those of earlier
/// micro-batches. On the CPU, the function runs eagerly. It also does, with a warning, if a capture fails or there are
/// too many shapes.
class HEDDLE_API CapturedStep {
 public:
  /// Maps a batch on the parameters' device to a scalar loss, and any metrics. A replay repeats only its GPU work, so
  /// all that changes between calls must be in the batch, in the model, or in tensors that are changed in place.
  using Loss = std::function<StepResult(const Batch& batch)>;

  static constexpr size_t kMaxGraphs = 128;

  /// Trains `model`, which must outlive the step. The graphs are captured again when one of its parameters or buffers
  /// is replaced, moved, frozen or unfrozen, and after `train()` or `eval()`. Throws c10::ValueError unless some
  /// parameters train, all on one device.
  CapturedStep(const torch::nn::Module& model, Loss loss);
  /// Trains a fixed list of tensors. The graphs are captured again when one gets other memory, as by `set_data` or
  /// `Module::to`, or is frozen or unfrozen.
  CapturedStep(const std::vector<at::Tensor>& parameters, Loss loss);
  CapturedStep(CapturedStep&&) noexcept;
  CapturedStep& operator=(CapturedStep&&) noexcept;
  ~CapturedStep();

  /// Adds the gradients of `factor` times the loss to the parameters' own, and returns the loss. The batch may be on
  /// the host. A parameter's `grad` may live in a graph's memory, so clone it if you need it after the next call.
  at::Tensor backward(const Batch& batch, double factor = 1) { return backward_with_metrics(batch, factor).loss; }

  /// As `backward`, but also returns the function's metrics, detached. Neither call waits for the GPU.
  StepResult backward_with_metrics(const Batch& batch, double factor = 1);

  /// Drops the graphs and gives their memory back, as before an evaluation or after the function's behaviour changes.
  void release();

  /// Returns the number of graphs that the step holds.
  [[nodiscard]] size_t graphs() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace heddle
