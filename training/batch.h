#pragma once

// What goes into a training step's forward and backward passes, and what comes out.

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace heddle {

/// The tensors of one batch, by name or by position. A member may be undefined.
///
///   const Batch batch{{"tokens", tokens}, {"targets", targets}};
///   model(batch["tokens"]);
class HEDDLE_API Batch {
 public:
  Batch() = default;
  /// Throws c10::ValueError if a name comes twice.
  Batch(std::initializer_list<std::pair<std::string, at::Tensor>> members);
  /// Makes a batch whose members have positions but no names.
  Batch(std::initializer_list<at::Tensor> tensors) : tensors_(tensors) {}
  // NOLINTNEXTLINE(google-explicit-constructor): a list of tensors is a batch without names
  Batch(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {}

  /// Returns the member of that name. Throws c10::ValueError, which lists the members, if there is none.
  const at::Tensor& operator[](const std::string& name) const;
  const at::Tensor& operator[](size_t position) const { return tensors_.at(position); }
  // NOLINTNEXTLINE(google-explicit-constructor): a function of a list of tensors takes any batch
  operator const std::vector<at::Tensor>&() const { return tensors_; }

  [[nodiscard]] size_t size() const { return tensors_.size(); }
  /// The members' names in order, or nothing if they have none.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

  /// Returns a batch with the same names, in which each defined member has gone through `function`.
  [[nodiscard]] Batch map(const std::function<at::Tensor(const at::Tensor&)>& function) const;
  /// Returns the batch on `device`, with contiguous members. A copy to a GPU does not make the host wait.
  [[nodiscard]] Batch to(at::Device device) const;

 private:
  std::vector<std::string> names_;
  std::vector<at::Tensor> tensors_;
};

/// A batch's loss, and any other metrics, such as an accuracy. A bare loss converts to it.
struct StepResult {
  // NOLINTNEXTLINE(google-explicit-constructor)
  StepResult(at::Tensor scalar = {}, std::map<std::string, at::Tensor> others = {})
      : loss(std::move(scalar)), metrics(std::move(others)) {}

  at::Tensor loss;
  std::map<std::string, at::Tensor> metrics;
};

}  // namespace heddle
