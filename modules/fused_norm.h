#pragma once

#include <heddle/autograd/residual_norm.h>
#include <heddle/core/yaml_fields.h>
#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/pimpl.h>

namespace heddle {

struct FusedNormOptions {
  static constexpr const char* kType = "FusedNorm";

  FusedNormOptions() = default;
  explicit FusedNormOptions(int64_t embed_dim) : embed_dim_(embed_dim) {}

  TORCH_ARG(int64_t, embed_dim) = 0;
  TORCH_ARG(NormType, norm_type) = NormType::kLayer;
  TORCH_ARG(double, eps) = 1e-5;
  /// Whether LayerNorm has a bias. RMSNorm never has one.
  TORCH_ARG(bool, bias) = true;
  /// Whether the norm has a weight, and so can have a bias.
  TORCH_ARG(bool, elementwise_affine) = true;
};

/// Binds the options to YAML keys of the same names.
HEDDLE_API void describe(yaml::Fields& fields, FusedNormOptions& options);

/// LayerNorm or RMSNorm over the last axis, on Heddle's kernels. Bad options throw c10::ValueError.
class HEDDLE_API FusedNormImpl : public torch::nn::Cloneable<FusedNormImpl> {
 public:
  explicit FusedNormImpl(int64_t embed_dim) : FusedNormImpl(FusedNormOptions(embed_dim)) {}
  explicit FusedNormImpl(FusedNormOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// The result has the input's shape and type, under autocast too. `scale` and `shift` are adaLN's optional
  /// modulation, as in NormWeights.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& scale = {}, const at::Tensor& shift = {});
  /// For a pre-norm block: adds the residual's pending update to its stream, and returns the normalized sum, all in one
  /// kernel. The result has the type that autocast gives a projection's input.
  [[nodiscard]] at::Tensor forward_to_projection(Residual& residual, const at::Tensor& scale = {},
                                                 const at::Tensor& shift = {}) const;
  /// For a post-norm block: returns a Residual whose stream is the normalized sum of the given stream and update. The
  /// same kernel writes its `rounded_stream`.
  [[nodiscard]] Residual forward_residual(const Residual& residual, const at::Tensor& scale = {},
                                          const at::Tensor& shift = {}) const;

  /// Returns the norm as the fused functions take it.
  [[nodiscard]] NormWeights weights(const at::Tensor& scale = {}, const at::Tensor& shift = {}) const {
    return {weight, bias, options.norm_type(), options.eps(), scale, shift};
  }

  FusedNormOptions options;
  at::Tensor weight;  ///< undefined without `elementwise_affine`
  at::Tensor bias;    ///< undefined in RMSNorm, and when the option is off

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(FusedNorm);

}  // namespace heddle
