#pragma once

#include <heddle/autograd/linear_cross_entropy.h>
#include <heddle/core/yaml_fields.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace heddle {

struct LinearCrossEntropyOptions {
  static constexpr const char* kType = "LinearCrossEntropy";

  LinearCrossEntropyOptions() = default;
  LinearCrossEntropyOptions(int64_t embed_dim, int64_t classes) : embed_dim_(embed_dim), classes_(classes) {}

  TORCH_ARG(int64_t, embed_dim) = 0;
  TORCH_ARG(int64_t, classes) = 0;
  /// `ignore_index`, `reduction` and `softcap` are as in `linear_cross_entropy`.
  TORCH_ARG(int64_t, ignore_index) = -100;
  TORCH_ARG(Reduction, reduction) = Reduction::kMean;
  TORCH_ARG(double, softcap) = 0;
};

/// Binds the options to YAML keys of the same names.
HEDDLE_API void describe(yaml::Fields& fields, LinearCrossEntropyOptions& options);

/// An output layer without a bias, and its loss. A model with tied embeddings calls `linear_cross_entropy` on the
/// embedding's weight instead. Bad options throw c10::ValueError.
class HEDDLE_API LinearCrossEntropyImpl : public torch::nn::Cloneable<LinearCrossEntropyImpl> {
 public:
  LinearCrossEntropyImpl(int64_t embed_dim, int64_t classes)
      : LinearCrossEntropyImpl(LinearCrossEntropyOptions(embed_dim, classes)) {}
  explicit LinearCrossEntropyImpl(LinearCrossEntropyOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Returns the loss of integer `target` [...] given `input` [..., E].
  at::Tensor forward(const at::Tensor& input, const at::Tensor& target);
  /// Returns the logits [..., classes] for `input` [..., E], after the soft cap.
  [[nodiscard]] at::Tensor logits(const at::Tensor& input) const;

  LinearCrossEntropyOptions options;
  at::Tensor weight;  ///< [classes, E]
};

TORCH_MODULE(LinearCrossEntropy);

}  // namespace heddle
