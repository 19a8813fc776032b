#pragma once

#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/pimpl.h>

namespace heddle {

struct HEDDLE_API FusedSoftmaxOptions {
  static constexpr const char* kType = "FusedSoftmax";

  /// Whether the module returns log-probabilities. It cannot be combined with dropout.
  TORCH_ARG(bool, log) = false;
  /// Row i of the last two axes sees columns 0 to i.
  TORCH_ARG(bool, causal) = false;
  /// Multiplies the input, before the mask is added.
  TORCH_ARG(double, scale) = 1.0;
  /// The probability of dropping an output, in training mode.
  TORCH_ARG(double, dropout) = 0.0;

 public:
  /// Sets `dropout` to 1 - `probability`, which is in (0, 1].
  FusedSoftmaxOptions& keep_prob(double probability);
};

/// Binds the options to YAML keys of the same names. A key that is left out keeps its value.
HEDDLE_API void describe(yaml::Fields& fields, FusedSoftmaxOptions& options);

/// Scale, mask, softmax and dropout over the last axis, in one pass. Bad options throw c10::ValueError.
class HEDDLE_API FusedSoftmaxImpl : public torch::nn::Cloneable<FusedSoftmaxImpl> {
 public:
  explicit FusedSoftmaxImpl(const FusedSoftmaxOptions& settings = {});

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `mask` is bool or float and broadcasts to `input`, as in heddle::softmax.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {});

  FusedSoftmaxOptions options;

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(FusedSoftmax);

}  // namespace heddle
