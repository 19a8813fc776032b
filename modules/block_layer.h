#pragma once

// A TransformerBlock has two slots: one for a layer that mixes tokens, such as attention, and one for a feed-forward
// layer. The block has the norms and the residual connections around it.

#include <heddle/core/api.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/batch_layout.h>
#include <torch/nn/module.h>

#include <any>
#include <memory>
#include <string>

namespace heddle {

namespace autograd {
class PendingNorm;
}  // namespace autograd

/// The interface of a layer in a TransformerBlock. Derive from it in addition to torch::nn::Module.
class HEDDLE_API BlockLayer {
 public:
  virtual ~BlockLayer() = default;

  /// Maps the block's tokens [..., E] to the update of its residual stream, which has their shape. An implementation
  /// must throw if `batch` has a member that should affect the result but that it does not support.
  virtual at::Tensor forward_in_block(const at::Tensor& input, const BatchLayout& batch) = 0;
};

/// The options of a BlockLayer. They name the module as `Module`, and have a function `describe` for their YAML keys.
template <typename Options>
concept BlockLayerOptions = requires(Options options) {
  typename Options::Module;
  Options::kType;
  options.embed_dim();
};

/// Holds the options of any BlockLayer.
class BlockSlot {
 public:
  template <BlockLayerOptions Options>
  BlockSlot(Options options)
      : options_(std::move(options)),
        type_(Options::kType),
        embed_dim_([](std::any& held) -> int64_t& { return std::any_cast<Options&>(held).embed_dim(); }),
        describe_([](yaml::Fields& fields, std::any& held) { describe(fields, std::any_cast<Options&>(held)); }),
        make_([](const std::any& held) -> std::shared_ptr<torch::nn::Module> {
          static_assert(std::is_base_of_v<BlockLayer, typename Options::Module>);
          return std::make_shared<typename Options::Module>(std::any_cast<const Options&>(held));
        }) {}

  /// The YAML `type` of the layer.
  [[nodiscard]] const std::string& type() const { return type_; }
  [[nodiscard]] int64_t& embed_dim() { return embed_dim_(options_); }

  /// Returns the options. Throws c10::ValueError unless they have this type.
  template <BlockLayerOptions Options>
  [[nodiscard]] const Options& as() const {
    TORCH_CHECK_VALUE(type_ == Options::kType, "TransformerBlock: the slot holds a ", type_, ", not a ",
                      Options::kType);
    return std::any_cast<const Options&>(options_);
  }
  template <BlockLayerOptions Options>
  [[nodiscard]] Options& as() {
    return const_cast<Options&>(std::as_const(*this).template as<Options>());
  }

  /// Binds the layer's options to their YAML keys.
  void describe_layer(yaml::Fields& fields) { describe_(fields, options_); }
  /// Returns a new module, which is a BlockLayer.
  [[nodiscard]] std::shared_ptr<torch::nn::Module> make_layer() const { return make_(options_); }

 private:
  std::any options_;
  std::string type_;
  int64_t& (*embed_dim_)(std::any&);
  void (*describe_)(yaml::Fields&, std::any&);
  std::shared_ptr<torch::nn::Module> (*make_)(const std::any&);
};

}  // namespace heddle
