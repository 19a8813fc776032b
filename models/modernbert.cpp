// ModernBERT (Warner et al., 2024), as Hugging Face's model for sequence classification: pre-norm blocks with rotary
// positions and GeGLU, of which two in three attend within a band.

#include <heddle/heddle.h>
#include <heddle/models/activation.h>
#include <heddle/models/head.h>
#include <heddle/models/layer_pattern.h>
#include <heddle/models/layers.h>
#include <heddle/models/registry.h>
#include <heddle/models/rotary_settings.h>
#include <heddle/models/rotary_tables.h>
#include <heddle/models/run_keys.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

/// The defaults are those of the base model.
struct ModernBertConfig : ClassifierConfig {
  explicit ModernBertConfig(nlohmann::json json) {
    require_setting(json, "mlp_dropout", nlohmann::json::array({0}));
    require_setting(json, "is_causal", {false, nullptr});
    require_setting(json, "classifier_pooling", nlohmann::json::array({"cls", "mean"}));
    layers = read_size(json, "num_hidden_layers", 22, kMaxLayers);
    vocab_size = read_size(json, "vocab_size", 50368);
    json["max_position_embeddings"] = positions = read_size(json, "max_position_embeddings", 8192);
    padding_token = read_setting<int64_t>(json, "pad_token_id");
    initial_deviation = read_real(json, "initializer_range", 0.02);
    embedding_dropout = read_real(json, "embedding_dropout", 0);
    classifier_dropout = read_real(json, "classifier_dropout", 0);
    pools_mean = json.value("classifier_pooling", "cls") == "mean";
    head_has_bias = read_flag(json, "classifier_bias", false);
    head_activation = read_activation(json, "classifier_activation", Activation::kGelu);
    block.eps(read_real(json, "norm_eps", 1e-5)).norm_bias(read_flag(json, "norm_bias", false));
    block.mlp()
        .hidden_dim(read_size(json, "intermediate_size", 1152))
        .gated(true)
        .bias(read_flag(json, "mlp_bias", false))
        .activation(read_activation(json, "hidden_activation", Activation::kGelu));

    const nlohmann::json scaling = json.value("rope_scaling", nlohmann::json());
    const double theta = read_real(json, "global_rope_theta", 16e4);
    block.attention()
        .embed_dim(read_size(json, "hidden_size", 768))
        .num_heads(read_size(json, "num_attention_heads", 12))
        .bias(read_flag(json, "attention_bias", false))
        .dropout(read_real(json, "attention_dropout", 0))
        .rotary(read_rope_of_layers(json, LayerPattern::kFull, scaling, theta))
        .output_projection(true);
    // In early configs, a null stands for the full layers' theta.
    const double band_theta = read_real(json, "local_rope_theta", json.contains("local_rope_theta") ? theta : 1e4);
    band_rotary = read_rope_of_layers(json, LayerPattern::kSliding, scaling, band_theta);
    reach = read_count(json, "sliding_window", read_size(json, "local_attention", 128) / 2);
    banded = LayerPattern::read(json, LayerPattern::kSliding, layers,
                                LayerPattern::all_but(0, read_size(json, "global_attn_every_n_layers", 3)));
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    const FusedAttentionOptions& attention = block.attention();
    const RotaryOptions rotary = attention.rotary().value_or(RotaryOptions());
    return {{"model_type", "modernbert"},
            {"architectures", {"ModernBertForSequenceClassification"}},
            {"num_hidden_layers", layers},
            {"vocab_size", vocab_size},
            {"max_position_embeddings", positions},
            {"intermediate_size", or_null(block.mlp().hidden_dim())},
            {"hidden_size", attention.embed_dim()},
            {"num_attention_heads", attention.num_heads()},
            {"norm_eps", block.eps()},
            {"attention_bias", attention.bias()},
            {"attention_dropout", attention.dropout()},
            {"embedding_dropout", embedding_dropout.value_or(block.dropout())},
            {"classifier_dropout", classifier_dropout.value_or(block.dropout())},
            {"classifier_pooling", pools_mean ? "mean" : "cls"},
            {"local_attention", 2 * reach},
            {"layer_types", banded.to_json(LayerPattern::kSliding, layers)},
            {"rope_parameters",
             {{LayerPattern::kFull, rope_parameters_of(rotary)},
              {LayerPattern::kSliding, rope_parameters_of(band_rotary)}}},
            {"rope_scaling", nullptr},
            {"global_rope_theta", rotary.theta()},
            {"local_rope_theta", band_rotary.theta()}};
  }

  void describe(yaml::Fields& model) override {
    describe_dropout(model, block.dropout(), "embedding_dropout", embedding_dropout);
    describe_dropout(model, block.dropout(), "classifier_dropout", classifier_dropout);
    describe_attention(model, block.attention());
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override { return with_attention_shapes({}); }

  [[nodiscard]] Footprint footprint() const override {
    Footprint least = blocks_footprint(block.attention(), layers, block.mlp().hidden_dim().value_or(0) * 3 / 2);
    least.parameters += static_cast<double>(vocab_size * width());
    least.size_keys = "the size of model.pretrained";
    return least;
  }

  [[nodiscard]] WeightRules weight_rules() const override {
    return {
        {"blocks.*.attention.lora.qkv", {"model.layers.*.attn.Wqkv"}},
        {"blocks.*.attention.lora.out", {"model.layers.*.attn.Wo"}},
        {"blocks.*.mlp.lora.gate_up", {"model.layers.*.mlp.Wi"}},
        {"blocks.*.mlp.lora.down", {"model.layers.*.mlp.Wo"}},
        {"tokens", {"model.embeddings.tok_embeddings"}},
        {"embedding_norm", {"model.embeddings.norm"}},
        {"blocks.*.attention_norm", {"model.layers.*.attn_norm"}},
        {"blocks.*.attention.qkv", {"model.layers.*.attn.Wqkv"}},
        {"blocks.*.attention.out", {"model.layers.*.attn.Wo"}},
        {"blocks.*.attention", {"model.layers.*.attn"}},  // for parameters that an option adds
        {"blocks.*.mlp_norm", {"model.layers.*.mlp_norm"}},
        {"blocks.*.mlp.expand", {"model.layers.*.mlp.Wi"}},
        {"blocks.*.mlp.contract", {"model.layers.*.mlp.Wo"}},
        {"norm", {"model.final_norm"}},
        {"pooler", {"head.dense"}},
        {"pooler_norm", {"head.norm"}},
    };
  }

  [[nodiscard]] std::shared_ptr<Classifier> build(int64_t classes, const BuildOptions& options) const override;
  [[nodiscard]] int64_t width() const { return block.attention().embed_dim(); }
  [[nodiscard]] FusedNorm norm() const {
    return FusedNorm(FusedNormOptions(width()).eps(block.eps()).bias(block.norm_bias()));
  }

  /// The first block reads the embedding's norm, and has none of its own before attention.
  [[nodiscard]] TransformerBlockOptions block_of(int64_t layer) const {
    TransformerBlockOptions options = block;
    FusedAttentionOptions& attention = options.attention().lora(lora_under(*this, "blocks.*.attention."));
    options.attention_norm(layer > 0).mlp().lora(lora_under(*this, "blocks.*.mlp."));
    if (attention.dropout() > 0) options.attention_output_dropout(attention.dropout());
    if (!banded.contains(layer)) return options;
    attention.rotary(band_rotary);
    limit_window(attention.window_left(), reach);
    limit_window(attention.window_right(), reach);
    return options;
  }

  int64_t layers;
  int64_t vocab_size;
  std::optional<int64_t> padding_token;
  TransformerBlockOptions block;  ///< as in a layer of full attention
  LayerPattern banded;
  int64_t reach;  ///< how many keys the band has on each side of a query
  RotaryOptions band_rotary;
  std::optional<double> embedding_dropout;
  std::optional<double> classifier_dropout;
  bool pools_mean;  ///< Otherwise the classifier reads the first token.
  bool head_has_bias;
  Activation head_activation;
  double initial_deviation;
};

class ModernBert : public Classifier {
 public:
  ModernBert(const ModernBertConfig& config, int64_t classes, const BuildOptions& options)
      : Classifier(config), config_(config) {
    const int64_t width = config.width();
    tokens_ = register_module("tokens", torch::nn::Embedding(config.vocab_size, width));
    if (config.padding_token < config.vocab_size) tokens_->options.padding_idx(config.padding_token);
    embedding_norm_ = register_module("embedding_norm", config.norm());
    blocks_ = register_module("blocks", torch::nn::ModuleList());
    for (int64_t layer = 0; layer < config.layers; ++layer)
      blocks_->push_back(TransformerBlock(config.block_of(layer)));
    norm_ = register_module("norm", config.norm());
    pooler_ =
        register_module("pooler", torch::nn::Linear(torch::nn::LinearOptions(width, width).bias(config.head_has_bias)));
    pooler_norm_ = register_module("pooler_norm", config.norm());
    classifier_ = register_module("classifier", torch::nn::Linear(width, classes));
    initialize(*this, config.initial_deviation);
    place(options, {"pooler", "pooler_norm", "classifier"});
  }

  torch::Tensor hidden_states(const torch::Tensor& tokens, const torch::Tensor& attention_mask) override {
    Residual x{dropped(embedding_norm_(as_residual(tokens_(tokens))), config_.embedding_dropout)};
    const std::vector<BatchLayout> layouts =
        with_rotary_tables({.mask = PreparedMask(padding_mask(attention_mask)).tensor()}, tokens, *blocks_);
    for (size_t layer = 0; layer < layouts.size(); ++layer) {
      x = blocks_[layer]->as<TransformerBlock>()->forward_residual(x, {}, {}, layouts[layer]);
    }
    return norm_(x.sum());
  }

  torch::Tensor logits(const torch::Tensor& tokens, const torch::Tensor& attention_mask) override {
    const torch::Tensor hidden = hidden_states(tokens, attention_mask);
    const torch::Tensor is_real = attention_mask.unsqueeze(2).ne(0);
    const torch::Tensor pooled =
        config_.pools_mean ? (hidden * is_real).sum(1) / is_real.sum(1).clamp_min(1) : hidden.select(1, 0);
    return classifier_(
        dropped(pooler_norm_(activate(pooler_(pooled), config_.head_activation)), config_.classifier_dropout));
  }

  [[nodiscard]] std::vector<std::string> head_names() const override {
    return {"classifier.weight", "classifier.bias"};
  }
  void load_head(const LazyTensors& checkpoint) override { copy_head(*this, checkpoint, "head.dense.weight"); }

 private:
  [[nodiscard]] torch::Tensor dropped(const torch::Tensor& x, std::optional<double> rate) const {
    return torch::dropout(x, rate.value_or(config_.block.dropout()), is_training());
  }

  /// Takes the family's model for any task, and leaves that task's last layer out. `head` may be missing, and then
  /// stays as it is.
  [[nodiscard]] LazyTensors in_current_form(const LazyTensors& checkpoint) override {
    LazyTensors renamed;
    for (const auto& [name, tensor] : export_weights(*this, weight_rules)) {
      if (name.starts_with("head.") || name.starts_with("classifier.")) renamed[name] = tensor;
    }
    for (const auto& [name, tensor] : checkpoint) {
      if (name.starts_with("decoder.") || name.starts_with("classifier.")) continue;
      renamed[name.starts_with("model.") || name.starts_with("head.") ? name : "model." + name] = tensor;
    }
    return renamed;
  }

  ModernBertConfig config_;
  torch::nn::Embedding tokens_{nullptr};
  FusedNorm embedding_norm_{nullptr};
  torch::nn::ModuleList blocks_{nullptr};
  FusedNorm norm_{nullptr};
  torch::nn::Linear pooler_{nullptr};
  FusedNorm pooler_norm_{nullptr};
  torch::nn::Linear classifier_{nullptr};
};

std::shared_ptr<Classifier> ModernBertConfig::build(int64_t classes, const BuildOptions& options) const {
  return std::make_shared<ModernBert>(*this, classes, options);
}

}  // namespace

std::unique_ptr<Config> read_modernbert_config(const nlohmann::json& json) {
  return std::make_unique<ModernBertConfig>(json);
}

}  // namespace heddle::models
