#pragma once

// The settings of Llama and of the families that differ from it only in those: Mistral, Qwen2, Qwen3, Gemma 2 and
// Gemma 3's text model.

#include <heddle/models/model.h>
#include <heddle/modules/transformer_block.h>

#include <cmath>

namespace heddle::models {

class LlamaConfig : public LanguageModelConfig {
 public:
  explicit LlamaConfig(const nlohmann::json& given);

  void describe(yaml::Fields& model) override;
  [[nodiscard]] std::vector<std::string> fixed_keys() const override;
  [[nodiscard]] nlohmann::json to_json() const override;
  [[nodiscard]] Footprint footprint(double tokens) const override;
  [[nodiscard]] WeightRules weight_rules() const override;
  [[nodiscard]] std::shared_ptr<LanguageModel> build(const BuildOptions& options) const override;
  [[nodiscard]] int64_t heads() const override { return block.attention().num_heads(); }
  [[nodiscard]] bool is_sparse() const override { return block.attention().sparse().has_value(); }

  [[nodiscard]] double embedding_scale() const { return is_gemma_ ? std::sqrt(block.attention().embed_dim()) : 1; }
  /// Whether a layer attends within the sliding window.
  [[nodiscard]] bool slides(int64_t layer) const;
  [[nodiscard]] TransformerBlockOptions block_of(int64_t layer) const;

  int64_t layers;
  TransformerBlockOptions block;         ///< as in a layer that has no sliding window
  std::optional<int64_t> padding_token;  ///< Its embedding gets no gradient as an input.
  double logit_softcap = 0;
  double initial_deviation;

 private:
  void read_attention(const nlohmann::json& json);
  void read_windows(const nlohmann::json& json);
  void resolve_heads();

  std::string family_;
  bool is_gemma_;
  int64_t mlp_width_;
  std::optional<int64_t> window_;
  /// The layers that slide are these, or those of this pattern repeated.
  std::vector<bool> sliding_pattern_{false};
  int64_t first_sliding_layer_ = 0;
  std::optional<RotaryOptions> sliding_rotary_;  ///< Gemma 3 has other angles in the sliding layers.
};

}  // namespace heddle::models
