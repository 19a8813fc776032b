// BERT (Devlin et al., 2019), RoBERTa (Liu et al., 2019) and DistilBERT (Sanh et al., 2019), with a classifier on the
// first token, as Hugging Face's models for sequence classification.

#include <heddle/heddle.h>
#include <heddle/models/head.h>
#include <heddle/models/layers.h>
#include <heddle/models/registry.h>
#include <heddle/models/run_keys.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

enum class Encoder : uint8_t { kBert, kRoberta, kDistilbert };

// DistilBERT's config.json has other names for these keys of BERT's. `transformers` also reads BERT's names for the
// first few, and prefers them.
constexpr size_t kGenericKeys = 3;
constexpr auto kDistilbertKeys = std::to_array<std::pair<const char*, const char*>>({
    {"num_hidden_layers", "n_layers"},
    {"hidden_size", "dim"},
    {"num_attention_heads", "n_heads"},
    {"intermediate_size", "hidden_dim"},
    {"hidden_act", "activation"},
    {"hidden_dropout_prob", "dropout"},
    {"attention_probs_dropout_prob", "attention_dropout"},
    {"classifier_dropout", "seq_classif_dropout"},
});

/// The defaults are those of each family's base model.
struct BertConfig : ClassifierConfig {
  explicit BertConfig(nlohmann::json json) : model_type(json.at("model_type")) {
    if (model_type.ends_with("roberta")) encoder = Encoder::kRoberta;
    if (model_type == "distilbert") encoder = Encoder::kDistilbert;
    const bool is_distilled = encoder == Encoder::kDistilbert;
    for (size_t i = 0; is_distilled && i < kDistilbertKeys.size(); ++i) {
      const auto& [key, other] = kDistilbertKeys.at(i);
      if (i >= kGenericKeys) json.erase(key);
      if (json.contains(other)) json.emplace(key, json[other]);
    }
    require_setting(json, "position_embedding_type", {"absolute"});
    for (const char* key : {"is_decoder", "is_causal", "add_cross_attention", "sinusoidal_pos_embds"})
      require_setting(json, key, {false});
    layers = read_size(json, "num_hidden_layers", is_distilled ? 6 : 12, kMaxLayers);
    vocab_size = read_size(json, "vocab_size", model_type == "roberta" ? 50265 : 30522);
    padding_token = read_setting<int64_t>(json, "pad_token_id").value_or(encoder == Encoder::kRoberta ? 1 : 0);
    position_rows = read_size(json, "max_position_embeddings", 512);
    positions = position_rows - (encoder == Encoder::kRoberta ? padding_token + 1 : 0);
    token_types = is_distilled ? 0 : read_size(json, "type_vocab_size", 2);
    mlp_width = read_size(json, "intermediate_size", 3072);
    activation = read_activation(json, "hidden_act", Activation::kGelu);
    dropout = read_real(json, "hidden_dropout_prob", 0.1);
    classifier_dropout = read_real(json, "classifier_dropout", is_distilled ? 0.2 : dropout);
    initial_deviation = read_real(json, "initializer_range", 0.02);
    eps = is_distilled ? 1e-12 : read_real(json, "layer_norm_eps", 1e-12);
    attention.embed_dim(read_size(json, "hidden_size", 768))
        .num_heads(read_size(json, "num_attention_heads", 12))
        .dropout(read_real(json, "attention_probs_dropout_prob", 0.1))
        .output_projection(true);
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    const std::map<std::string, std::string> classes{
        {"bert", "Bert"}, {"roberta", "Roberta"}, {"xlm-roberta", "XLMRoberta"}, {"distilbert", "DistilBert"}};
    nlohmann::json json{{"model_type", model_type},
                        {"architectures", {classes.at(model_type) + "ForSequenceClassification"}},
                        {"num_hidden_layers", layers},
                        {"vocab_size", vocab_size},
                        {"max_position_embeddings", position_rows},
                        {"intermediate_size", mlp_width},
                        {"hidden_dropout_prob", dropout},
                        {"classifier_dropout", or_null(classifier_dropout)},
                        {"hidden_size", attention.embed_dim()},
                        {"num_attention_heads", attention.num_heads()},
                        {"attention_probs_dropout_prob", attention.dropout()}};
    if (encoder != Encoder::kDistilbert) {
      json.update({{"type_vocab_size", token_types}, {"layer_norm_eps", eps}});
      return json;
    }
    json["classifier_dropout"] = classifier_dropout.value_or(dropout);
    for (const auto& [key, other] : kDistilbertKeys) {
      if (json.contains(key)) json[other] = json[key];
      json.erase(key);
    }
    return json;
  }

  void describe(yaml::Fields& model) override {
    describe_dropout(model, dropout, "classifier_dropout", classifier_dropout);
    describe_attention(model, attention);
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override { return with_attention_shapes({}); }

  [[nodiscard]] Footprint footprint() const override {
    Footprint least = blocks_footprint(attention, layers, mlp_width);
    least.parameters += static_cast<double>(vocab_size + positions) * static_cast<double>(attention.embed_dim());
    least.size_keys = "the size of model.pretrained";
    return least;
  }

  /// Hugging Face's names for the encoder, and for the two layers that follow it.
  [[nodiscard]] std::string body() const { return std::array{"bert.", "roberta.", "distilbert."}.at(index()); }
  [[nodiscard]] std::string pooler() const {
    return std::array{"bert.pooler.dense", "classifier.dense", "pre_classifier"}.at(index());
  }
  [[nodiscard]] std::string head() const {
    return std::array{"classifier", "classifier.out_proj", "classifier"}.at(index());
  }

  [[nodiscard]] WeightRules weight_rules() const override {
    const bool is_distilled = encoder == Encoder::kDistilbert;
    const auto in_layer = [&](const char* name, const char* distilled) {
      return body() + (is_distilled ? "transformer" : "encoder") + ".layer.*." + (is_distilled ? distilled : name);
    };
    const std::string query = in_layer("attention.self.query", "attention.q_lin");
    const std::string key = in_layer("attention.self.key", "attention.k_lin");
    const std::string value = in_layer("attention.self.value", "attention.v_lin");
    const std::string out = in_layer("attention.output.dense", "attention.out_lin");
    const std::string up = in_layer("intermediate.dense", "ffn.lin1");
    const std::string down = in_layer("output.dense", "ffn.lin2");
    return {
        {"blocks.*.attention.lora.q", {query}},
        {"blocks.*.attention.lora.k", {key}},
        {"blocks.*.attention.lora.v", {value}},
        {"blocks.*.attention.lora.out", {out}},
        {"blocks.*.mlp.lora.up", {up}},
        {"blocks.*.mlp.lora.down", {down}},
        {"tokens", {body() + "embeddings.word_embeddings"}},
        {"positions", {body() + "embeddings.position_embeddings"}},
        {"token_types", {body() + "embeddings.token_type_embeddings"}},
        {"norm", {body() + "embeddings.LayerNorm"}},
        {"blocks.*.attention.qkv", {query, key, value}},
        {"blocks.*.attention.out", {out}},
        {"blocks.*.attention", {in_layer("attention.self", "attention")}},  // for parameters that an option adds
        {"blocks.*.attention_norm", {in_layer("attention.output.LayerNorm", "sa_layer_norm")}},
        {"blocks.*.mlp.expand", {up}},
        {"blocks.*.mlp.contract", {down}},
        {"blocks.*.mlp_norm", {in_layer("output.LayerNorm", "output_layer_norm")}},
        {"pooler", {pooler()}},
        {"classifier", {head()}},
    };
  }

  [[nodiscard]] std::shared_ptr<Classifier> build(int64_t classes, const BuildOptions& options) const override;
  [[nodiscard]] FusedNorm norm() const { return FusedNorm(FusedNormOptions(attention.embed_dim()).eps(eps)); }
  [[nodiscard]] TransformerBlockOptions block() const {
    TransformerBlockOptions options(attention);
    options.attention().lora(lora_under(*this, "blocks.*.attention."));
    options.mlp().hidden_dim(mlp_width).activation(activation).lora(lora_under(*this, "blocks.*.mlp."));
    if (encoder == Encoder::kDistilbert) options.attention_output_dropout(0.0);
    return options.norm_placement(NormPlacement::kPost).eps(eps).dropout(dropout);
  }
  [[nodiscard]] size_t index() const { return static_cast<size_t>(encoder); }

  std::string model_type;
  Encoder encoder = Encoder::kBert;
  int64_t layers;
  int64_t vocab_size;
  int64_t padding_token;
  int64_t position_rows;  ///< RoBERTa's positions start after its padding token's number.
  int64_t token_types;
  int64_t mlp_width;
  Activation activation;
  double dropout;  ///< applies to the embeddings, and to what each block adds
  std::optional<double> classifier_dropout;
  double eps;
  double initial_deviation;
  FusedAttentionOptions attention;
};

class Bert : public Classifier {
 public:
  Bert(const BertConfig& config, int64_t classes, const BuildOptions& options) : Classifier(config), config_(config) {
    former_names = {{"blocks.*.mlp_norm", {"blocks.*.norm"}}, {"blocks.*.mlp", {"blocks.*"}}};
    const int64_t width = config.attention.embed_dim();
    tokens_ = register_module("tokens", torch::nn::Embedding(config.vocab_size, width));
    positions_ = register_module("positions", torch::nn::Embedding(config.position_rows, width));
    if (config.token_types > 0)
      token_types_ = register_module("token_types", torch::nn::Embedding(config.token_types, width));
    norm_ = register_module("norm", config.norm());
    blocks_ = register_module("blocks", torch::nn::ModuleList());
    pooler_ = register_module("pooler", torch::nn::Linear(width, width));
    classifier_ = register_module("classifier", torch::nn::Linear(width, classes));
    for (int64_t layer = 0; layer < config.layers; ++layer) blocks_->push_back(TransformerBlock(config.block()));
    initialize(*this, config.initial_deviation);
    place(options, {"pooler", "classifier"});
  }

  torch::Tensor hidden_states(const torch::Tensor& tokens, const torch::Tensor& attention_mask) override {
    torch::Tensor x = as_residual(tokens_(tokens));
    if (token_types_) x = x + token_types_->weight[0];
    x = x + positions_->weight.narrow(0, config_.position_rows - config_.positions, tokens.size(1));
    const Residual state{torch::dropout(norm_(x), config_.dropout, is_training())};
    const BatchLayout batch{.mask = PreparedMask(padding_mask(attention_mask)).tensor()};
    return forward_blocks(blocks_, state, {}, {}, batch).stream;
  }

  torch::Tensor logits(const torch::Tensor& tokens, const torch::Tensor& attention_mask) override {
    const double rate = config_.classifier_dropout.value_or(config_.dropout);
    const torch::Tensor first = hidden_states(tokens, attention_mask).select(1, 0);
    const torch::Tensor pooled =
        pooler_(torch::dropout(first, config_.encoder == Encoder::kRoberta ? rate : 0, is_training()));
    return classifier_(
        torch::dropout(config_.encoder == Encoder::kDistilbert ? pooled.relu() : pooled.tanh(), rate, is_training()));
  }

  [[nodiscard]] std::vector<std::string> head_names() const override {
    return {config_.head() + ".weight", config_.head() + ".bias"};
  }

  void load_head(const LazyTensors& checkpoint) override { copy_head(*this, checkpoint, config_.pooler() + ".weight"); }

 private:
  /// Takes the family's model for any task, and leaves that task's layers out. The pooler may be missing, and then
  /// stays as it is.
  [[nodiscard]] LazyTensors in_current_form(const LazyTensors& checkpoint) override {
    const std::string body = config_.body();
    LazyTensors renamed;
    for (const auto& [name, tensor] : export_weights(*this, weight_rules)) {
      if (name.starts_with(config_.pooler() + ".") || name.starts_with(config_.head() + ".")) renamed[name] = tensor;
    }
    for (const auto& [given, tensor] : checkpoint) {
      const auto opens_with = [&name = given](const char* start) { return name.starts_with(start); };
      std::string name =
          std::ranges::any_of(std::array{"embeddings.", "encoder.", "transformer.", "pooler."}, opens_with)
              ? body + given
              : given;
      // Early checkpoints call LayerNorm's parameters gamma and beta.
      if (name.ends_with(".gamma")) name.replace(name.rfind('.'), std::string::npos, ".weight");
      if (name.ends_with(".beta")) name.replace(name.rfind('.'), std::string::npos, ".bias");
      const bool is_encoders = name.starts_with(body) && !name.starts_with(body + "pooler.") && !name.ends_with("_ids");
      if (is_encoders || name.starts_with(config_.pooler() + ".")) renamed[name] = tensor;
    }
    return renamed;
  }

  BertConfig config_;
  torch::nn::Embedding tokens_{nullptr};
  torch::nn::Embedding positions_{nullptr};
  torch::nn::Embedding token_types_{nullptr};
  FusedNorm norm_{nullptr};
  torch::nn::ModuleList blocks_{nullptr};
  torch::nn::Linear pooler_{nullptr};
  torch::nn::Linear classifier_{nullptr};
};

std::shared_ptr<Classifier> BertConfig::build(int64_t classes, const BuildOptions& options) const {
  return std::make_shared<Bert>(*this, classes, options);
}

}  // namespace

std::unique_ptr<Config> read_bert_config(const nlohmann::json& json) { return std::make_unique<BertConfig>(json); }

}  // namespace heddle::models
