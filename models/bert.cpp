// BERT (Devlin et al., 2019) with a classifier on its first token, as Hugging Face's BertForSequenceClassification.

#include <heddle/heddle.h>
#include <heddle/models/layers.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

/// The defaults are those of BERT base.
struct BertConfig : ClassifierConfig {
  explicit BertConfig(const nlohmann::json& json) {
    require_setting(json, "hidden_act", {"gelu"});
    require_setting(json, "position_embedding_type", {"absolute"});
    for (const char* key : {"is_decoder", "add_cross_attention"}) require_setting(json, key, {false});
    layers = read_size(json, "num_hidden_layers", 12);
    vocab_size = read_size(json, "vocab_size", 30522);
    positions = read_size(json, "max_position_embeddings", 512);
    token_types = read_size(json, "type_vocab_size", 2);
    mlp_width = read_size(json, "intermediate_size", 3072);
    dropout = read_real(json, "hidden_dropout_prob", 0.1);
    classifier_dropout = read_setting<double>(json, "classifier_dropout");
    eps = read_real(json, "layer_norm_eps", 1e-12);
    attention.embed_dim(read_size(json, "hidden_size", 768))
        .num_heads(read_size(json, "num_attention_heads", 12))
        .dropout(read_real(json, "attention_probs_dropout_prob", 0.1))
        .output_projection(true);
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    return {{"model_type", "bert"},
            {"architectures", {"BertForSequenceClassification"}},
            {"num_hidden_layers", layers},
            {"vocab_size", vocab_size},
            {"max_position_embeddings", positions},
            {"type_vocab_size", token_types},
            {"intermediate_size", mlp_width},
            {"hidden_dropout_prob", dropout},
            {"classifier_dropout", classifier_dropout ? nlohmann::json(*classifier_dropout) : nlohmann::json()},
            {"layer_norm_eps", eps},
            {"hidden_size", attention.embed_dim()},
            {"num_attention_heads", attention.num_heads()},
            {"attention_probs_dropout_prob", attention.dropout()}};
  }

  void describe(yaml::Fields& model) override {
    describe_dropout(model, dropout, "classifier_dropout", classifier_dropout);
    describe_attention(model, attention);
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override { return with_attention_shapes({}); }

  [[nodiscard]] Footprint footprint(double tokens) const override {
    Footprint least = blocks_footprint(attention, layers, mlp_width, tokens);
    least.parameters += static_cast<double>(vocab_size + positions) * static_cast<double>(attention.embed_dim());
    least.size_keys = "the size of model.pretrained";
    return least;
  }

  [[nodiscard]] std::shared_ptr<Classifier> build(int64_t classes) const override;

  int64_t layers;
  int64_t vocab_size;
  int64_t token_types;
  int64_t mlp_width;
  double dropout;  ///< applies to the embeddings, and to what each block adds
  std::optional<double> classifier_dropout;
  double eps;
  FusedAttentionOptions attention;
};

class BertBlock : public torch::nn::Module {
 public:
  explicit BertBlock(const BertConfig& config)
      : dropout_(config.dropout),
        attention_(register_module("attention", FusedAttention(config.attention))),
        attention_norm_(register_module("attention_norm", layer_norm(config.attention.embed_dim(), config.eps))),
        expand_(register_module("expand", torch::nn::Linear(config.attention.embed_dim(), config.mlp_width))),
        contract_(register_module("contract", torch::nn::Linear(config.mlp_width, config.attention.embed_dim()))),
        norm_(register_module("norm", layer_norm(config.attention.embed_dim(), config.eps))) {}

  torch::Tensor forward(torch::Tensor x, const PreparedMask& mask) {
    x = attention_norm_(x + torch::dropout(attention_(x, mask), dropout_, is_training()));
    return norm_(x + torch::dropout(contract_(torch::gelu(expand_(x))), dropout_, is_training()));
  }

 private:
  double dropout_;
  FusedAttention attention_;
  torch::nn::LayerNorm attention_norm_;
  torch::nn::Linear expand_;
  torch::nn::Linear contract_;
  torch::nn::LayerNorm norm_;
};

// Returns a tensor's name in today's BertForSequenceClassification. Early checkpoints call LayerNorm's gamma and beta.
std::string current_bert_name(std::string name) {
  if (!name.starts_with("bert.")) name.insert(0, "bert.");
  if (name.ends_with(".gamma")) name.replace(name.rfind('.'), std::string::npos, ".weight");
  if (name.ends_with(".beta")) name.replace(name.rfind('.'), std::string::npos, ".bias");
  return name;
}

class Bert : public Classifier {
 public:
  Bert(const BertConfig& config, int64_t classes)
      : dropout_(config.dropout),
        classifier_dropout_(config.classifier_dropout.value_or(config.dropout)),
        tokens_(register_module("tokens", torch::nn::Embedding(config.vocab_size, config.attention.embed_dim()))),
        positions_(register_module("positions", torch::nn::Embedding(config.positions, config.attention.embed_dim()))),
        token_types_(
            register_module("token_types", torch::nn::Embedding(config.token_types, config.attention.embed_dim()))),
        norm_(register_module("norm", layer_norm(config.attention.embed_dim(), config.eps))),
        blocks_(register_module("blocks", torch::nn::ModuleList())),
        pooler_(
            register_module("pooler", torch::nn::Linear(config.attention.embed_dim(), config.attention.embed_dim()))),
        classifier_(register_module("classifier", torch::nn::Linear(config.attention.embed_dim(), classes))) {
    for (int64_t layer = 0; layer < config.layers; ++layer) blocks_->push_back(std::make_shared<BertBlock>(config));
    initialize(*this);
  }

  torch::Tensor hidden_states(const torch::Tensor& tokens, const torch::Tensor& attention_mask) override {
    const torch::Tensor embedded =
        tokens_(tokens) + token_types_->weight[0] + positions_->weight.narrow(0, 0, tokens.size(1));
    torch::Tensor x = torch::dropout(norm_(embedded), dropout_, is_training());
    const PreparedMask mask(padding_mask(attention_mask));
    for (const auto& block : *blocks_) {
      x = run_block(
          checkpoints_activations,
          [block, mask](const torch::Tensor& input) { return block->as<BertBlock>()->forward(input, mask); }, x);
    }
    return x;
  }

  torch::Tensor logits(const torch::Tensor& tokens, const torch::Tensor& attention_mask) override {
    const torch::Tensor pooled = pooler_(hidden_states(tokens, attention_mask).select(1, 0)).tanh();
    return classifier_(torch::dropout(pooled, classifier_dropout_, is_training()));
  }

  /// This takes any of Hugging Face's BERT models. The pooler may be missing, and then stays as it is.
  void load_pretrained(const TensorMap& checkpoint) override {
    TensorMap renamed;
    for (const auto& [name, tensor] : export_weights(*this, weight_rules())) {
      if (name.starts_with("bert.pooler.") || name.starts_with("classifier.")) renamed[name] = tensor;
    }
    for (const auto& [name, tensor] : checkpoint) {
      const bool is_head =
          name.starts_with("cls.") || name.starts_with("qa_outputs.") || name.starts_with("classifier.");
      if (!is_head && !name.ends_with("position_ids")) renamed[current_bert_name(name)] = tensor;
    }
    load_weights(*this, renamed, weight_rules());
  }

  [[nodiscard]] std::vector<std::string> head_names() const override {
    return {"classifier.weight", "classifier.bias"};
  }

  [[nodiscard]] WeightRules weight_rules() const override {
    const std::string layer = "bert.encoder.layer.*.";
    return {
        {"tokens", {"bert.embeddings.word_embeddings"}},
        {"positions", {"bert.embeddings.position_embeddings"}},
        {"token_types", {"bert.embeddings.token_type_embeddings"}},
        {"norm", {"bert.embeddings.LayerNorm"}},
        {"blocks.*.attention.qkv",
         {layer + "attention.self.query", layer + "attention.self.key", layer + "attention.self.value"}},
        {"blocks.*.attention.out", {layer + "attention.output.dense"}},
        {"blocks.*.attention", {layer + "attention.self"}},  // for parameters that an option adds
        {"blocks.*.attention_norm", {layer + "attention.output.LayerNorm"}},
        {"blocks.*.expand", {layer + "intermediate.dense"}},
        {"blocks.*.contract", {layer + "output.dense"}},
        {"blocks.*.norm", {layer + "output.LayerNorm"}},
        {"pooler", {"bert.pooler.dense"}},
    };
  }

 private:
  double dropout_;
  double classifier_dropout_;
  torch::nn::Embedding tokens_;
  torch::nn::Embedding positions_;
  torch::nn::Embedding token_types_;
  torch::nn::LayerNorm norm_;
  torch::nn::ModuleList blocks_;
  torch::nn::Linear pooler_;
  torch::nn::Linear classifier_;
};

std::shared_ptr<Classifier> BertConfig::build(int64_t classes) const { return std::make_shared<Bert>(*this, classes); }

}  // namespace

std::unique_ptr<Config> read_bert_config(const nlohmann::json& json) { return std::make_unique<BertConfig>(json); }

}  // namespace heddle::models
