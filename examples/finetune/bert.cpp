#include <heddle/examples/finetune/bert.h>
#include <heddle/examples/finetune/layers.h>
#include <heddle/examples/finetune/sources.h>
#include <torch/torch.h>

namespace heddle::finetune {
namespace {

class EncoderBlock : public torch::nn::Module {
 public:
  explicit EncoderBlock(const BertConfig& config)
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

// As BertForSequenceClassification has it today. The first checkpoints call LayerNorm's parameters gamma and beta.
std::string current_name(std::string name) {
  if (!name.starts_with("bert.") && !name.starts_with("classifier.")) name.insert(0, "bert.");
  if (name.ends_with(".gamma")) name.replace(name.rfind('.'), std::string::npos, ".weight");
  if (name.ends_with(".beta")) name.replace(name.rfind('.'), std::string::npos, ".bias");
  return name;
}

}  // namespace

BertConfig BertConfig::from_json(const nlohmann::json& json) {
  require_setting(json, "model_type", {"bert"});
  require_setting(json, "hidden_act", {"gelu"});
  require_setting(json, "position_embedding_type", {"absolute"});
  require_setting(json, "is_decoder", {false});
  BertConfig config;
  config.layers = json.value("num_hidden_layers", config.layers);
  config.vocab_size = json.value("vocab_size", config.vocab_size);
  config.positions = json.value("max_position_embeddings", config.positions);
  config.token_types = json.value("type_vocab_size", config.token_types);
  config.mlp_width = json.value("intermediate_size", config.mlp_width);
  config.dropout = json.value("hidden_dropout_prob", config.dropout);
  config.eps = json.value("layer_norm_eps", config.eps);
  auto& attention = config.attention;
  attention.embed_dim(json.value("hidden_size", attention.embed_dim()))
      .num_heads(json.value("num_attention_heads", attention.num_heads()))
      .dropout(json.value("attention_probs_dropout_prob", attention.dropout()));
  return config;
}

nlohmann::json BertConfig::to_json() const {
  return {{"model_type", "bert"},
          {"architectures", {"BertForSequenceClassification"}},
          {"num_hidden_layers", layers},
          {"vocab_size", vocab_size},
          {"max_position_embeddings", positions},
          {"type_vocab_size", token_types},
          {"intermediate_size", mlp_width},
          {"hidden_dropout_prob", dropout},
          {"layer_norm_eps", eps},
          {"hidden_size", attention.embed_dim()},
          {"num_attention_heads", attention.num_heads()},
          {"attention_probs_dropout_prob", attention.dropout()}};
}

Bert::Bert(const BertConfig& config, int64_t classes)
    : dropout_(config.dropout),
      tokens_(register_module("tokens", torch::nn::Embedding(config.vocab_size, config.attention.embed_dim()))),
      positions_(register_module("positions", torch::nn::Embedding(config.positions, config.attention.embed_dim()))),
      token_types_(
          register_module("token_types", torch::nn::Embedding(config.token_types, config.attention.embed_dim()))),
      norm_(register_module("norm", layer_norm(config.attention.embed_dim(), config.eps))),
      blocks_(register_module("blocks", torch::nn::ModuleList())),
      pooler_(register_module("pooler", torch::nn::Linear(config.attention.embed_dim(), config.attention.embed_dim()))),
      classifier_(register_module("classifier", torch::nn::Linear(config.attention.embed_dim(), classes))) {
  for (int64_t layer = 0; layer < config.layers; ++layer) blocks_->push_back(std::make_shared<EncoderBlock>(config));
  initialize(*this);
}

torch::Tensor Bert::hidden_states(const torch::Tensor& tokens, const torch::Tensor& attention_mask) {
  const torch::Tensor embedded =
      tokens_(tokens) + token_types_->weight[0] + positions_->weight.narrow(0, 0, tokens.size(1));
  torch::Tensor x = torch::dropout(norm_(embedded), dropout_, is_training());
  const PreparedMask mask(padding_mask(attention_mask));
  for (const auto& block : *blocks_) {
    x = run_block(
        checkpoints_activations,
        [block, mask](const torch::Tensor& input) { return block->as<EncoderBlock>()->forward(input, mask); }, x);
  }
  return x;
}

torch::Tensor Bert::logits(const torch::Tensor& tokens, const torch::Tensor& attention_mask) {
  const torch::Tensor pooled = pooler_(hidden_states(tokens, attention_mask).select(1, 0)).tanh();
  return classifier_(torch::dropout(pooled, dropout_, is_training()));
}

void Bert::load_pretrained(const std::filesystem::path& folder, bool with_classifier) {
  TensorMap checkpoint;
  for (const auto& [name, tensor] : export_weights(*this, weight_rules())) {
    if (name.starts_with("bert.pooler.") || name.starts_with("classifier.")) checkpoint[name] = tensor;
  }
  for (const auto& [name, tensor] : load_safetensors(folder)) {
    const bool is_another_head = name.starts_with("cls.") || name.starts_with("qa_outputs.") ||
                                 (name.starts_with("classifier.") && !with_classifier);
    if (!is_another_head && !name.ends_with("position_ids")) checkpoint[current_name(name)] = tensor;
  }
  load_weights(*this, checkpoint, weight_rules());
}

const WeightRules& Bert::weight_rules() {
  static const std::string kLayer = "bert.encoder.layer.*.";
  static const WeightRules kRules{
      {"tokens", {"bert.embeddings.word_embeddings"}},
      {"positions", {"bert.embeddings.position_embeddings"}},
      {"token_types", {"bert.embeddings.token_type_embeddings"}},
      {"norm", {"bert.embeddings.LayerNorm"}},
      {"blocks.*.attention.qkv",
       {kLayer + "attention.self.query", kLayer + "attention.self.key", kLayer + "attention.self.value"}},
      {"blocks.*.attention.out", {kLayer + "attention.output.dense"}},
      {"blocks.*.attention_norm", {kLayer + "attention.output.LayerNorm"}},
      {"blocks.*.expand", {kLayer + "intermediate.dense"}},
      {"blocks.*.contract", {kLayer + "output.dense"}},
      {"blocks.*.norm", {kLayer + "output.LayerNorm"}},
      {"pooler", {"bert.pooler.dense"}},
  };
  return kRules;
}

}  // namespace heddle::finetune
