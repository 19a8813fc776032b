#pragma once

#include <heddle/autograd/spatial_attention.h>
#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/attention_options.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/modules/container/any_value.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/pimpl.h>

namespace heddle {

/// The options of SpatialAttention, which include those of ModuleOptions, with positions counted in row-major order.
struct SpatialAttentionOptions : ModuleOptions<SpatialAttentionOptions> {
  static constexpr const char* kType = "SpatialAttention";

  SpatialAttentionOptions() = default;
  explicit SpatialAttentionOptions(int64_t channels) : channels_(channels) {}

  TORCH_ARG(int64_t, channels) = 0;
  TORCH_ARG(int64_t, num_heads) = 1;
  /// GroupNorm's groups and epsilon.
  TORCH_ARG(int64_t, num_groups) = 32;
  TORCH_ARG(double, eps) = 1e-6;
  /// Makes the module cross-attention: keys and values come from a context of this many channels.
  TORCH_ARG(std::optional<int64_t>, context_channels) = std::nullopt;
};

/// Binds the options to YAML keys of the same names. A key that is left out keeps its value.
HEDDLE_API void describe(yaml::Fields& fields, SpatialAttentionOptions& options);

/// The attention block of an image autoencoder: `input + out(spatial_attention(qkv(norm(input))))`, with 1 x 1
/// convolutions for projections. Bad options and inputs throw c10::ValueError.
class HEDDLE_API SpatialAttentionImpl : public torch::nn::Cloneable<SpatialAttentionImpl> {
 public:
  explicit SpatialAttentionImpl(int64_t channels) : SpatialAttentionImpl(SpatialAttentionOptions(channels)) {}
  explicit SpatialAttentionImpl(SpatialAttentionOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `input` is [B, channels, ...], and the result has its shape and memory format. `mask` is as in
  /// `spatial_attention`. `context` is [B, context_channels, ...], and is not normalized.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {}, const at::Tensor& context = {});

  SpatialAttentionOptions options;
  torch::nn::GroupNorm norm{nullptr};
  torch::nn::Conv2d qkv{nullptr};  ///< the channels of Q, then K, then V; empty with `context_channels`
  torch::nn::Conv2d q{nullptr};    ///< the Q projection, used instead of `qkv` when `context_channels` is set
  torch::nn::Conv2d kv{nullptr};   ///< the K and V projections of the context
  torch::nn::Conv2d out{nullptr};

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())})
};

TORCH_MODULE(SpatialAttention);

}  // namespace heddle
