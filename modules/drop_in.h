#pragma once

// LibTorch's attention and transformer modules on Heddle's kernels. Each derives from its namesake and replaces only
// `forward`, so it has the same options, members, parameter names and initialization, and `torch::load` reads the files
// that LibTorch's module saved. Inputs are [S, B, E]. A float attention mask [Sq, Sk] is added to the scores. A bool
// one, and a padding mask [B, Sk], are true at the positions to hide, as in Python. A call that is wrong throws
// c10::ValueError.

#include <heddle/core/api.h>
#include <torch/nn/modules/transformercoder.h>

namespace heddle {

namespace modules {

/// The base class of the drop-in modules. It overrides `clone`, which would otherwise return LibTorch's module.
template <typename Self, typename Base>
class DropIn : public Base {  // NOLINT(bugprone-crtp-constructor-accessibility): the constructors are Base's
 public:
  using Base::Base;

  [[nodiscard]] std::shared_ptr<torch::nn::Module> clone(
      const std::optional<at::Device>& device = std::nullopt) const override {
    auto copy = std::make_shared<Self>(static_cast<const Self&>(*this));
    static_cast<Base&>(*copy) = dynamic_cast<const Base&>(*Base::clone(device));
    return copy;
  }
};

}  // namespace modules

using torch::nn::MultiheadAttentionOptions;
using torch::nn::TransformerDecoderLayerOptions;
using torch::nn::TransformerEncoderLayerOptions;

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): LibTorch's `forward` is not virtual
class HEDDLE_API MultiheadAttentionImpl
    : public modules::DropIn<MultiheadAttentionImpl, torch::nn::MultiheadAttentionImpl> {
 public:
  using DropIn::DropIn;

  /// Returns the output and the attention weights. Those take quadratic memory and a slower backend, so pass
  /// `need_weights = false` unless you read them.
  std::tuple<at::Tensor, at::Tensor> forward(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                             const at::Tensor& key_padding_mask = {}, bool need_weights = true,
                                             const at::Tensor& attn_mask = {}, bool average_attn_weights = true);
};
TORCH_MODULE(MultiheadAttention);

class HEDDLE_API TransformerEncoderLayerImpl
    : public modules::DropIn<TransformerEncoderLayerImpl, torch::nn::TransformerEncoderLayerImpl> {
 public:
  using DropIn::DropIn;

  at::Tensor forward(const at::Tensor& src, const at::Tensor& src_mask = {},
                     const at::Tensor& src_key_padding_mask = {});
};
TORCH_MODULE(TransformerEncoderLayer);

class HEDDLE_API TransformerDecoderLayerImpl
    : public modules::DropIn<TransformerDecoderLayerImpl, torch::nn::TransformerDecoderLayerImpl> {
 public:
  using DropIn::DropIn;

  at::Tensor forward(const at::Tensor& tgt, const at::Tensor& memory, const at::Tensor& tgt_mask = {},
                     const at::Tensor& memory_mask = {}, const at::Tensor& tgt_key_padding_mask = {},
                     const at::Tensor& memory_key_padding_mask = {});
};
TORCH_MODULE(TransformerDecoderLayer);

// LibTorch's stacks call its own layers' `forward`, so they need drop-ins too.

struct TransformerEncoderOptions : torch::nn::TransformerEncoderOptions {
  using torch::nn::TransformerEncoderOptions::TransformerEncoderOptions;
  TransformerEncoderOptions(const TransformerEncoderLayer& layer, int64_t layers)
      : TransformerEncoderOptions(torch::nn::TransformerEncoderLayer(
                                      std::static_pointer_cast<torch::nn::TransformerEncoderLayerImpl>(layer.ptr())),
                                  layers) {}
};

class HEDDLE_API TransformerEncoderImpl
    : public modules::DropIn<TransformerEncoderImpl, torch::nn::TransformerEncoderImpl> {
 public:
  using DropIn::DropIn;
  TransformerEncoderImpl(const TransformerEncoderLayer& layer, int64_t num_layers)
      : DropIn(TransformerEncoderOptions(layer, num_layers)) {}

  at::Tensor forward(const at::Tensor& src, const at::Tensor& src_mask = {},
                     const at::Tensor& src_key_padding_mask = {});
};
TORCH_MODULE(TransformerEncoder);

struct TransformerDecoderOptions : torch::nn::TransformerDecoderOptions {
  using torch::nn::TransformerDecoderOptions::TransformerDecoderOptions;
  TransformerDecoderOptions(const TransformerDecoderLayer& layer, int64_t layers)
      : TransformerDecoderOptions(torch::nn::TransformerDecoderLayer(
                                      std::static_pointer_cast<torch::nn::TransformerDecoderLayerImpl>(layer.ptr())),
                                  layers) {}
};

class HEDDLE_API TransformerDecoderImpl
    : public modules::DropIn<TransformerDecoderImpl, torch::nn::TransformerDecoderImpl> {
 public:
  using DropIn::DropIn;
  TransformerDecoderImpl(const TransformerDecoderLayer& layer, int64_t num_layers)
      : DropIn(TransformerDecoderOptions(layer, num_layers)) {}

  at::Tensor forward(const at::Tensor& tgt, const at::Tensor& memory, const at::Tensor& tgt_mask = {},
                     const at::Tensor& memory_mask = {}, const at::Tensor& tgt_key_padding_mask = {},
                     const at::Tensor& memory_key_padding_mask = {});
};
TORCH_MODULE(TransformerDecoder);
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

}  // namespace heddle
