#pragma once

#include <heddle/heddle.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>

#include <nlohmann/json.hpp>

namespace heddle::finetune {

/// The defaults are BERT base.
struct BertConfig {
  int64_t layers = 12;
  int64_t vocab_size = 30522;
  int64_t positions = 512;
  int64_t token_types = 2;
  int64_t mlp_width = 3072;
  double dropout = 0.1;  ///< of the embeddings, of what each block adds, and before the classifier
  double eps = 1e-12;
  FusedAttentionOptions attention = FusedAttentionOptions(768, 12).output_projection(true).dropout(0.1);

  /// From and to Hugging Face's config.json. Throws for a model that is not BERT.
  static BertConfig from_json(const nlohmann::json& json);
  [[nodiscard]] nlohmann::json to_json() const;
};

/// A BERT encoder with a classifier on its first token.
class Bert : public torch::nn::Module {
 public:
  Bert(const BertConfig& config, int64_t classes);

  /// From tokens and a tokenizer's mask, both [B, S], to the last hidden states [B, S, E].
  torch::Tensor hidden_states(const torch::Tensor& tokens, const torch::Tensor& attention_mask);
  /// [B, classes].
  torch::Tensor logits(const torch::Tensor& tokens, const torch::Tensor& attention_mask);

  /// Loads any of Hugging Face's BERT models. The pooler and the classifier may be missing, and stay as they are.
  void load_pretrained(const std::filesystem::path& folder, bool with_classifier);
  static const WeightRules& weight_rules();

  bool checkpoints_activations = false;

 private:
  double dropout_;
  torch::nn::Embedding tokens_;
  torch::nn::Embedding positions_;
  torch::nn::Embedding token_types_;
  torch::nn::LayerNorm norm_;
  torch::nn::ModuleList blocks_;
  torch::nn::Linear pooler_;
  torch::nn::Linear classifier_;
};

}  // namespace heddle::finetune
