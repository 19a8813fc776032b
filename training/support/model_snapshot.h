#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace torch::nn {
class Module;
}

namespace heddle::training {

/// All that a CUDA graph has fixed about a model: which tensors it has, where and how they lie in memory, which of them
/// train, and its modules' modes. Their values are no part of it. A graph is valid while the snapshots compare equal.
class ModelSnapshot {
 public:
  ModelSnapshot() = default;
  explicit ModelSnapshot(std::vector<at::Tensor> parameters);
  explicit ModelSnapshot(const torch::nn::Module& model);

  bool operator==(const ModelSnapshot& other) const { return facts_ == other.facts_; }

  /// Returns the parameters that require a gradient, and a tied one only once.
  [[nodiscard]] std::vector<at::Tensor> trained() const;

 private:
  void add_facts_of(const at::Tensor& tensor);

  std::vector<at::Tensor> parameters_;
  std::vector<int64_t> facts_;
};

}  // namespace heddle::training
