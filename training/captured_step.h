#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <functional>
#include <memory>
#include <vector>

namespace heddle {

/// Runs a training step's forward and backward passes from a CUDA graph, so that the host no longer launches each
/// kernel. Dropout is fresh in every replay. The optimizer's few launches stay outside, with its schedule.
///
///   CapturedStep step(model->parameters(), [&](const std::vector<at::Tensor>& batch) { return loss_of(batch); });
///   optimizer.zero_grad();
///   for (const auto& batch : parts) step.backward(batch, 1.0 / parts.size());
///   optimizer.step();
///
/// Each new set of input shapes is captured once. On the CPU, and with a warning where a capture fails or there are too
/// many shapes, it runs the function as it is.
class HEDDLE_API CapturedStep {
 public:
  /// It maps inputs on the parameters' device to a scalar. A replay repeats its GPU work alone, so all that changes
  /// between calls must be in the inputs or in the values of tensors that stay where they are.
  using Loss = std::function<at::Tensor(const std::vector<at::Tensor>& inputs)>;

  static constexpr size_t kMaxGraphs = 64;

  /// Move and freeze the parameters before this. Throws c10::ValueError unless some of them train, all on one device.
  CapturedStep(const std::vector<at::Tensor>& parameters, Loss loss);
  CapturedStep(CapturedStep&&) noexcept;
  CapturedStep& operator=(CapturedStep&&) noexcept;
  ~CapturedStep();

  /// Adds the gradients of `factor` times the loss to the parameters' own, and returns the loss. An input may be on the
  /// host, or undefined. A gradient that is taken from a parameter is valid only until the next call.
  at::Tensor backward(const std::vector<at::Tensor>& inputs, double factor = 1);

  /// Drops the graphs and gives their memory back, as before an evaluation or after the function's behaviour changes.
  void release();

  [[nodiscard]] size_t graphs() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace heddle
