#include <heddle/models/adapter.h>
#include <heddle/models/llama_config.h>
#include <heddle/models/registry.h>
#include <heddle/models/rotary_settings.h>
#include <heddle/models/settings.h>

#include <cmath>

namespace heddle::models {
namespace {

// `defaults` are those of `transformers`, where they differ from Llama's. The family does not read the keys in `fixed`,
// so a config that has another value there is refused.
const nlohmann::json& llama_families() {
  static const nlohmann::json kFamilies = nlohmann::json::parse(R"({
    "llama": {
      "class": "LlamaForCausalLM",
      "defaults": {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
                   "num_attention_heads": 32, "max_position_embeddings": 2048},
      "fixed": {"sliding_window": null, "layer_types": null}},
    "mistral": {
      "class": "MistralForCausalLM",
      "defaults": {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                   "sliding_window": 4096},
      "fixed": {"attention_bias": false, "mlp_bias": false, "layer_types": null}},
    "qwen2": {
      "class": "Qwen2ForCausalLM",
      "defaults": {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                   "max_position_embeddings": 32768, "sliding_window": 4096},
      "fixed": {"attention_bias": true, "mlp_bias": false}},
    "qwen3": {
      "class": "Qwen3ForCausalLM",
      "defaults": {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
                   "max_position_embeddings": 32768, "sliding_window": 4096},
      "fixed": {"mlp_bias": false}},
    "gemma2": {
      "class": "Gemma2ForCausalLM",
      "defaults": {"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                   "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
                   "sliding_window": 4096, "pad_token_id": 0, "tie_word_embeddings": true,
                   "final_logit_softcapping": 30, "attn_logit_softcapping": 50},
      "fixed": {"mlp_bias": false}},
    "gemma3_text": {
      "class": "Gemma3ForCausalLM",
      "defaults": {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
                   "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                   "max_position_embeddings": 131072, "sliding_window": 4096, "pad_token_id": 0,
                   "tie_word_embeddings": true},
      "fixed": {"mlp_bias": false, "attn_logit_softcapping": null}}
  })");
  return kFamilies;
}

nlohmann::json with_defaults(const nlohmann::json& given, const nlohmann::json& family) {
  for (const auto& entry : family.at("fixed").items()) {
    require_setting(given, entry.key(), nlohmann::json::array({entry.value()}));
  }
  for (const char* key : {"use_bidirectional_attention", "attention_chunk_size"}) {
    require_setting(given, key, {false, nullptr});
  }
  require_setting(given, "is_causal", {true, nullptr});
  nlohmann::json json = llama_families().at("llama").at("defaults");
  for (const nlohmann::json* values : {&family.at("defaults"), &family.at("fixed"), &given}) json.update(*values);
  for (const auto& size : llama_families().at("llama").at("defaults").items()) {
    TORCH_CHECK(!json[size.key()].is_null(), "the pretrained model's ", size.key(), " is null, but must be a number");
  }
  return json;
}

nlohmann::json or_null(const auto& value) { return value ? nlohmann::json(*value) : nlohmann::json(); }

}  // namespace

LlamaConfig::LlamaConfig(const nlohmann::json& given)
    : family_(given.at("model_type")), is_gemma_(family_.starts_with("gemma")) {
  const nlohmann::json json = with_defaults(given, llama_families().at(family_));
  layers = read_size(json, "num_hidden_layers", 0, kMaxLayers);
  vocab_size = read_size(json, "vocab_size", 0);
  positions = read_size(json, "max_position_embeddings", 0);
  mlp_width_ = read_size(json, "intermediate_size", 0);
  ties_embeddings = read_flag(json, "tie_word_embeddings", false);
  padding_token = read_setting<int64_t>(json, "pad_token_id");
  initial_deviation = read_real(json, "initializer_range", 0.02);
  block.eps(read_real(json, "rms_norm_eps", 1e-6))
      .norm_type(is_gemma_ ? NormType::kZeroCenteredRms : NormType::kRms)
      .norm_placement(is_gemma_ ? NormPlacement::kSandwich : NormPlacement::kPre);
  block.mlp().gated(true).bias(read_flag(json, "mlp_bias", false));
  block.mlp().activation(is_gemma_ ? read_activation(json, "hidden_activation", Activation::kGeluTanh)
                                   : read_activation(json, "hidden_act", Activation::kSilu));
  if (is_gemma_) logit_softcap = read_real(json, "final_logit_softcapping", 0);
  read_attention(json);
  read_windows(json);
  // Without a width of its own, the config is a family's defaults, whose heads follow what a run sets.
  if (given.contains("hidden_size")) resolve_heads();
}

void LlamaConfig::read_attention(const nlohmann::json& json) {
  FusedAttentionOptions& attention = block.attention();
  attention.embed_dim(read_size(json, "hidden_size", 0))
      .num_heads(read_size(json, "num_attention_heads", 0))
      .num_kv_heads(read_optional_size(json, "num_key_value_heads"))
      .head_dim(read_optional_size(json, "head_dim"))
      .bias(read_flag(json, "attention_bias", false))
      .dropout(read_real(json, "attention_dropout", 0))
      .causal(true)
      .output_projection(true);
  if (family_ == "qwen2") attention.output_bias(false);
  if (family_ == "qwen3" || family_ == "gemma3_text") attention.qk_norm(block.norm_type()).qk_norm_eps(block.eps());
  if (is_gemma_) {
    attention.scale(1 / std::sqrt(read_real(json, "query_pre_attn_scalar", 256)));
    attention.softcap(read_real(json, "attn_logit_softcapping", 0));
  }

  const nlohmann::json scaling = json.value("rope_scaling", nlohmann::json());
  const nlohmann::json parameters = json.value("rope_parameters", nlohmann::json());
  if (family_ != "gemma3_text") {
    attention.rotary(read_rotary(scaling.empty() ? parameters : scaling, json, read_real(json, "rope_theta", 1e4)));
    return;
  }
  // Where each type of layer has its own parameters, `transformers` ignores the two keys that are erased here.
  nlohmann::json around = json;
  around.erase("original_max_position_embeddings");
  const auto of_layers = [&](const char* type, const nlohmann::json& changes, double theta) {
    nlohmann::json own = parameters.contains(type) ? parameters[type] : nlohmann::json();
    if (changes.is_object()) own.update(changes);
    if (own.is_object()) own.erase("truncate");
    return read_rotary(own, around, theta);
  };
  TORCH_CHECK(parameters.empty() || parameters.contains("full_attention") || parameters.contains("sliding_attention"),
              "the pretrained model's rope_parameters must have full_attention and sliding_attention");
  attention.rotary(of_layers("full_attention", scaling, read_real(json, "rope_theta", 1e6)));
  sliding_rotary_ = of_layers("sliding_attention", {}, read_real(json, "rope_local_base_freq", 1e4));
}

void LlamaConfig::read_windows(const nlohmann::json& json) {
  const bool is_qwen = family_.starts_with("qwen");
  if (!is_qwen || read_flag(json, "use_sliding_window", false)) window_ = read_setting<int64_t>(json, "sliding_window");
  TORCH_CHECK(window_.value_or(1) > 0, "the pretrained model's sliding_window must be positive");
  if (const nlohmann::json types = json.value("layer_types", nlohmann::json()); !types.is_null()) {
    TORCH_CHECK(types.is_array() && std::ssize(types) == layers,
                "the pretrained model's layer_types must have an entry for each of its ", layers, " layers");
    sliding_pattern_.clear();
    for (const nlohmann::json& type : types) {
      require_setting({{"layer_types", type}}, "layer_types", {"full_attention", "sliding_attention"});
      sliding_pattern_.push_back(type == "sliding_attention");
    }
  } else if (is_gemma_) {
    const int64_t period = family_ == "gemma2" ? 2 : read_size(json, "sliding_window_pattern", 6);
    sliding_pattern_.assign(std::min(period, kMaxLayers + 1), true);
    sliding_pattern_.back() = false;
  } else {
    sliding_pattern_ = {window_.has_value()};
    if (is_qwen) first_sliding_layer_ = read_setting<int64_t>(json, "max_window_layers").value_or(28);
  }
}

void LlamaConfig::resolve_heads() {
  FusedAttentionOptions& attention = block.attention();
  if (attention.num_heads() <= 0) return;
  attention.num_kv_heads(attention.num_kv_heads().value_or(attention.num_heads()));
  attention.head_dim(attention.head_dim().value_or(attention.embed_dim() / attention.num_heads()));
}

bool LlamaConfig::slides(int64_t layer) const {
  return layer >= first_sliding_layer_ && sliding_pattern_[layer % std::ssize(sliding_pattern_)];
}

TransformerBlockOptions LlamaConfig::block_of(int64_t layer) const {
  TransformerBlockOptions options = block;
  FusedAttentionOptions& attention = options.attention().lora(lora_under(*this, "blocks.*.attention."));
  options.mlp().hidden_dim(mlp_width_).lora(lora_under(*this, "blocks.*.mlp."));
  if (!slides(layer)) return options;
  if (sliding_rotary_) attention.rotary(sliding_rotary_);
  if (window_ && (attention.window_left() < 0 || attention.window_left() >= *window_))
    attention.window_left(*window_ - 1);
  return options;
}

void LlamaConfig::describe(yaml::Fields& model) {
  describe_size(model, "layers", layers, kMaxLayers);
  describe_size(model, "vocab_size", vocab_size);
  describe_size(model, "positions", positions);
  describe_size(model, "mlp_width", mlp_width_);
  model.optional("tie_embeddings", ties_embeddings);
  describe_rate(model, "dropout", block.dropout());
  describe_attention(model, block.attention());
  if (model.is_reading()) resolve_heads();
}

std::vector<std::string> LlamaConfig::fixed_keys() const {
  return with_attention_shapes({"layers", "vocab_size", "mlp_width", "tie_embeddings"});
}

// Rotary positions are written in the older form too, which earlier versions of `transformers` read.
nlohmann::json LlamaConfig::to_json() const {
  const FusedAttentionOptions& attention = block.attention();
  const nlohmann::json& family = llama_families().at(family_);
  const RotaryOptions rotary = attention.rotary().value_or(RotaryOptions());
  nlohmann::json json{
      {"model_type", family_},
      {"architectures", {family.at("class")}},
      {"num_hidden_layers", layers},
      {"vocab_size", vocab_size},
      {"max_position_embeddings", positions},
      {"intermediate_size", mlp_width_},
      {"tie_word_embeddings", ties_embeddings},
      {"rms_norm_eps", block.eps()},
      {"hidden_size", attention.embed_dim()},
      {"num_attention_heads", attention.num_heads()},
      {"num_key_value_heads", or_null(attention.num_kv_heads())},
      {"head_dim", or_null(attention.head_dim())},
      {"attention_dropout", attention.dropout()},
      {"rope_parameters", rotary_to_json(rotary)},
      {"rope_theta", rotary.theta()},
      {"rope_scaling", rotary.scaling() == RotaryScaling::kNone ? nlohmann::json() : rotary_to_json(rotary)}};
  if (!family.at("fixed").contains("attention_bias")) json["attention_bias"] = attention.bias();
  if (!family.at("fixed").contains("layer_types")) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      json["layer_types"].push_back(slides(layer) ? "sliding_attention" : "full_attention");
    }
  }
  if (family_ == "gemma2")
    json["attn_logit_softcapping"] = attention.softcap() != 0 ? nlohmann::json(attention.softcap()) : nlohmann::json();
  if (is_gemma_) json["query_pre_attn_scalar"] = std::llround(std::pow(attention.scale().value_or(1), -2));
  if (sliding_rotary_) {
    json["rope_parameters"] = {{"full_attention", rotary_to_json(rotary)},
                               {"sliding_attention", rotary_to_json(*sliding_rotary_)}};
    json["rope_local_base_freq"] = sliding_rotary_->theta();
  }
  return json;
}

Footprint LlamaConfig::footprint(double tokens) const {
  Footprint least = blocks_footprint(block.attention(), layers, mlp_width_ * 3 / 2, tokens);
  least.parameters += static_cast<double>(vocab_size * block.attention().embed_dim()) * (ties_embeddings ? 1 : 2);
  least.is_made_on_host = false;
  least.size_keys = "model.attention.embed_dim, model.layers, model.mlp_width or model.vocab_size";
  return least;
}

WeightRules LlamaConfig::weight_rules() const {
  const std::string layer = "model.layers.*.";
  const std::string attention = layer + "self_attn.";
  const std::string mlp = layer + "mlp.";
  const int64_t key_heads = block.attention().num_kv_heads().value_or(heads());
  return {
      {"blocks.*.attention.lora.q", {attention + "q_proj"}},
      {"blocks.*.attention.lora.k", {attention + "k_proj"}},
      {"blocks.*.attention.lora.v", {attention + "v_proj"}},
      {"blocks.*.attention.lora.out", {attention + "o_proj"}},
      {"blocks.*.mlp.lora.gate", {mlp + "gate_proj"}},
      {"blocks.*.mlp.lora.up", {mlp + "up_proj"}},
      {"blocks.*.mlp.lora.down", {mlp + "down_proj"}},
      {"tokens", {"model.embed_tokens"}},
      {"blocks.*.attention_norm", {layer + "input_layernorm"}},
      {"blocks.*.attention.qkv",
       {attention + "q_proj", attention + "k_proj", attention + "v_proj"},
       Orientation::kOutIn,
       {heads(), key_heads, key_heads}},
      {"blocks.*.attention.out", {attention + "o_proj"}},
      {"blocks.*.attention", {layer + "self_attn"}},
      {"blocks.*.attention_output_norm", {layer + "post_attention_layernorm"}},
      {"blocks.*.mlp_norm", {layer + (is_gemma_ ? "pre_feedforward_layernorm" : "post_attention_layernorm")}},
      {"blocks.*.mlp.expand", {mlp + "gate_proj", mlp + "up_proj"}},
      {"blocks.*.mlp.contract", {mlp + "down_proj"}},
      {"blocks.*.mlp_output_norm", {layer + "post_feedforward_layernorm"}},
      {"norm", {"model.norm"}},
      {"head", {"lm_head.weight"}},
  };
}

std::unique_ptr<Config> read_llama_config(const nlohmann::json& json) { return std::make_unique<LlamaConfig>(json); }

}  // namespace heddle::models
