#pragma once

#include <heddle/modules/block_layer.h>
#include <heddle/modules/fused_attention.h>
#include <heddle/modules/fused_mlp.h>
#include <heddle/modules/fused_norm.h>
#include <torch/nn/modules/container/modulelist.h>

namespace heddle {

/// Where a block normalizes around each of its layers f.
enum class NormPlacement : uint8_t {
  kPre,       ///< x + f(norm(x)), as in GPT-2 and Llama
  kPost,      ///< norm(x + f(x)), as in BERT
  kSandwich,  ///< x + norm(f(norm(x))), as in Gemma
  kOutput,    ///< x + norm(f(x)), as in Olmo
};

/// Adaptive LayerNorm (adaLN-Zero) around a layer f: `x + gate * f(norm(x) * (1 + scale) + shift)`. Each tensor is
/// optional, and is [B, E] or [B, 1, E] with a row for each sample.
struct Modulation {
  at::Tensor shift;
  at::Tensor scale;
  at::Tensor gate;
};

struct HEDDLE_API BlockModulation {
  Modulation attention;
  Modulation cross_attention;
  Modulation mlp;

  /// Splits [B, 6 * E] or [B, 6, E] as DiT and PixArt do: into attention's shift, scale and gate, and then the MLP's.
  /// Throws c10::ValueError for another shape.
  static BlockModulation of_chunks(const at::Tensor& chunks);
};

struct TransformerBlockOptions {
  static constexpr const char* kType = "TransformerBlock";

  TransformerBlockOptions() = default;
  template <BlockLayerOptions Options = FusedAttentionOptions>
  explicit TransformerBlockOptions(Options mixer) : attention_slot_(std::move(mixer)) {}

  /// The layer that mixes tokens. Its `embed_dim` is the block's. A FusedAttention gets an output projection.
  TORCH_ARG(BlockSlot, attention_slot) = FusedAttentionOptions();
  /// The attention that reads the memory. Its `embed_dim` and `num_heads` default to self-attention's.
  TORCH_ARG(std::optional<FusedAttentionOptions>, cross_attention);
  /// The feed-forward layer. Its `embed_dim` defaults to the block's.
  TORCH_ARG(BlockSlot, mlp_slot) = FusedMlpOptions();
  TORCH_ARG(NormType, norm_type) = NormType::kLayer;
  TORCH_ARG(double, eps) = 1e-5;
  /// Whether LayerNorm has a bias.
  TORCH_ARG(bool, norm_bias) = true;
  /// Whether the norms have parameters. Those of a diffusion transformer have none.
  TORCH_ARG(bool, elementwise_affine) = true;
  TORCH_ARG(NormPlacement, norm_placement) = NormPlacement::kPre;
  /// Whether the token mixer has the norm `attention_norm`. ModernBERT's first block has none.
  TORCH_ARG(bool, attention_norm) = true;
  /// The dropout rate of each layer's output, in training mode.
  TORCH_ARG(double, dropout) = 0;
  /// The dropout rate of the token mixer's output, where it differs from `dropout`, as in DistilBERT.
  TORCH_ARG(std::optional<double>, attention_output_dropout);

 public:
  /// Fills `attention_slot`.
  template <BlockLayerOptions Options = FusedAttentionOptions>
  TransformerBlockOptions& attention(Options mixer) {
    return attention_slot(BlockSlot(std::move(mixer)));
  }
  /// Returns the options in `attention_slot`. Throws c10::ValueError unless they have this type.
  template <BlockLayerOptions Options = FusedAttentionOptions>
  [[nodiscard]] Options& attention() {
    return attention_slot_.as<Options>();
  }
  template <BlockLayerOptions Options = FusedAttentionOptions>
  [[nodiscard]] const Options& attention() const {
    return attention_slot_.as<Options>();
  }

  /// Fills `mlp_slot`.
  template <BlockLayerOptions Options = FusedMlpOptions>
  TransformerBlockOptions& mlp(Options layer) {
    return mlp_slot(BlockSlot(std::move(layer)));
  }
  /// Returns the options in `mlp_slot`. Throws c10::ValueError unless they have this type.
  template <BlockLayerOptions Options = FusedMlpOptions>
  [[nodiscard]] Options& mlp() {
    return mlp_slot_.as<Options>();
  }
  template <BlockLayerOptions Options = FusedMlpOptions>
  [[nodiscard]] const Options& mlp() const {
    return mlp_slot_.as<Options>();
  }

  void cross_attention(modules::EmptyBraces) = delete;  // Write FusedAttentionOptions() or std::nullopt.
};

/// Binds the options to YAML keys of the same names. The slots are `attention` and `mlp`, each with a `type`.
HEDDLE_API void describe(yaml::Fields& fields, TransformerBlockOptions& options);

/// Gives what `forward_residual` of each TransformerBlock in turn gives. A post-norm block's last norm then waits for
/// the next block's first layer, and in FP8 also quantizes that layer's input. Throws c10::ValueError for any other
/// module.
[[nodiscard]] HEDDLE_API Residual forward_blocks(const torch::nn::ModuleList& blocks, Residual residual,
                                                 const at::Tensor& mask = {}, const at::Tensor& memory = {},
                                                 const BatchLayout& batch = {}, const at::Tensor& memory_mask = {});

/// A layer that mixes tokens, optionally cross-attention, and a feed-forward layer, each with its norm and its residual
/// connection. The norm of a layer NAME is the submodule `NAME_norm`. With NormPlacement::kOutput it is
/// `NAME_output_norm` instead, and kSandwich has both. Bad options throw c10::ValueError.
class HEDDLE_API TransformerBlockImpl : public torch::nn::Cloneable<TransformerBlockImpl> {
 public:
  explicit TransformerBlockImpl(TransformerBlockOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Maps [B, S, E] to the same shape. `mask` and `batch` go to the token mixer. Cross-attention takes `memory`,
  /// `memory_mask` and the batch's cache.
  at::Tensor forward(const at::Tensor& input, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                     const BatchLayout& batch = {}, const at::Tensor& memory_mask = {});
  /// `forward` for a stack of blocks. It leaves its last update for the next norm to add, which saves a pass over
  /// memory.
  [[nodiscard]] Residual forward_residual(Residual residual, const at::Tensor& mask = {}, const at::Tensor& memory = {},
                                          const BatchLayout& batch = {}, const at::Tensor& memory_mask = {});
  /// `forward_residual` for a diffusion transformer. A layer's scale and shift go to its `NAME_norm`.
  [[nodiscard]] Residual forward_modulated(Residual residual, const BlockModulation& modulation,
                                           const at::Tensor& mask = {}, const at::Tensor& memory = {},
                                           const BatchLayout& batch = {}, const at::Tensor& memory_mask = {});

  TransformerBlockOptions options;
  std::shared_ptr<torch::nn::Module> attention;  ///< the token mixer; `attention->as<FusedAttention>()` downcasts it
  FusedAttention cross_attention{nullptr};       ///< empty when the option is not set
  std::shared_ptr<torch::nn::Module> mlp;        ///< the feed-forward layer

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(at::Tensor())}, {2, torch::nn::AnyValue(at::Tensor())},
                           {3, torch::nn::AnyValue(BatchLayout())}, {4, torch::nn::AnyValue(at::Tensor())})

 private:
  struct Norms {
    FusedNorm main{nullptr};
    FusedNorm of_output{nullptr};  ///< only under kSandwich and kOutput
  };
  struct LayerCall;
  friend Residual forward_blocks(const torch::nn::ModuleList& blocks, Residual residual, const at::Tensor& mask,
                                 const at::Tensor& memory, const BatchLayout& batch, const at::Tensor& memory_mask);

  Norms register_norms(const std::string& layer);
  /// A layer runs the `post_norm` that the one before it has left, and leaves its own.
  void add_layer(Residual& residual, std::optional<NormWeights>& post_norm, Norms& norms, const Modulation& modulation,
                 double dropout, const LayerCall& call) const;
  void add_layers(Residual& residual, std::optional<NormWeights>& post_norm, const BlockModulation& modulation,
                  const at::Tensor& mask, const at::Tensor& memory, const BatchLayout& batch,
                  const at::Tensor& memory_mask);

  Norms attention_norms_;
  Norms cross_attention_norms_;
  Norms mlp_norms_;
};

TORCH_MODULE(TransformerBlock);

}  // namespace heddle
