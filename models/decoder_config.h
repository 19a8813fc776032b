#pragma once

// The settings that today's decoders share: an embedding, a stack of TransformerBlocks with RMSNorm and a gated MLP,
// and a last norm, under the names of Hugging Face's LlamaForCausalLM. A family derives from DecoderConfig, reads its
// own keys in its constructor, and overrides the functions in which its layers differ.

#include <heddle/models/layer_pattern.h>
#include <heddle/models/model.h>
#include <heddle/modules/transformer_block.h>

namespace heddle::models {

struct DecoderFamily {
  const char* architecture;  ///< its class in `transformers`
  /// JSON with the defaults of `transformers` that a series of families shares, where they differ from Llama's.
  const char* series_defaults = "{}";
  /// JSON with the family's own defaults, where they differ from Llama's and the series'.
  const char* defaults = "{}";
  /// JSON with keys that the family does not read. A config that has another value there is refused.
  const char* fixed = "{}";
  const char* activation_key = "hidden_act";
  Activation activation = Activation::kSilu;
  /// Whether the family reads `partial_rotary_factor`. The others rotate whole heads.
  bool rotates_fraction = false;
  /// Whether a checkpoint has `qkv_proj` and `gate_up_proj`, and not a projection for each of their parts.
  bool packs_projections = false;
};

class DecoderConfig : public LanguageModelConfig {
 public:
  void describe(yaml::Fields& model) override;
  [[nodiscard]] std::vector<std::string> fixed_keys() const override;
  [[nodiscard]] nlohmann::json to_json() const override;
  [[nodiscard]] Footprint footprint() const override;
  /// Each layer has rules of its own, since layers differ.
  [[nodiscard]] WeightRules weight_rules() const override;
  [[nodiscard]] std::shared_ptr<LanguageModel> build(const BuildOptions& options) const override;
  [[nodiscard]] int64_t heads() const override { return block.attention().num_heads(); }
  [[nodiscard]] bool is_sparse() const override { return block.attention().sparse().has_value(); }

  [[nodiscard]] int64_t width() const { return block.attention().embed_dim(); }
  /// Returns a layer's options, with its adapters. Its matrices are made in `placement`.
  [[nodiscard]] TransformerBlockOptions block_of(int64_t layer, const at::TensorOptions& placement) const;

  int64_t layers;
  TransformerBlockOptions block;         ///< as in a layer of full attention
  std::optional<int64_t> padding_token;  ///< the token whose embedding gets no gradient as an input
  bool scales_embeddings = false;        ///< by the square root of the width
  double logit_softcap = 0;
  double initial_deviation;

 protected:
  /// Reads all but the rotary positions and the sliding window, for which a family calls the functions below.
  DecoderConfig(const nlohmann::json& given, const DecoderFamily& family);

  /// Reads one `rope_parameters` for all layers.
  void read_rotary(double default_theta);
  /// Reads one for each type of layer. The older `rope_scaling` is that of the full layers.
  void read_rotary_by_layer_type(double full_theta, double sliding_theta);
  /// Reads `sliding_window`, and from `layer_types` the layers that have it.
  void read_window(const LayerPattern& default_layers);

  [[nodiscard]] virtual bool slides(int64_t layer) const { return sliding_layers_.contains(layer); }
  /// Returns a layer's attention. By default that is the block's, with the window and the rotary positions of the
  /// layer's type.
  [[nodiscard]] virtual FusedAttentionOptions attention_of(int64_t layer) const;
  /// Returns what mixes a layer's tokens, which by default is `attention_of`.
  [[nodiscard]] virtual BlockSlot mixer_of(int64_t layer, const std::optional<LoraOptions>& adapters,
                                           const at::TensorOptions& placement) const;
  /// Returns the mixer's rules, with our names from the block and Hugging Face's from its layer:
  /// {"attention.out", {"self_attn.o_proj"}}.
  [[nodiscard]] virtual WeightRules mixer_rules(int64_t layer) const;
  [[nodiscard]] virtual int64_t mlp_width_of(int64_t /*layer*/) const { return mlp_width_; }

  nlohmann::json settings_;  ///< the config.json, with the family's defaults
  std::optional<int64_t> window_;

 private:
  void resolve_heads();
  [[nodiscard]] WeightRules layer_rules(int64_t layer) const;

  DecoderFamily family_;
  int64_t mlp_width_;
  LayerPattern sliding_layers_;
  std::optional<RotaryOptions> sliding_rotary_;  ///< empty where all layers have the same angles
};

}  // namespace heddle::models
