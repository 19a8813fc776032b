#include <heddle/models/adapter.h>
#include <heddle/models/decoder_config.h>
#include <heddle/models/layers.h>
#include <heddle/models/rotary_settings.h>
#include <heddle/models/run_keys.h>
#include <heddle/models/settings.h>

namespace heddle::models {
namespace {

nlohmann::json with_defaults(const nlohmann::json& given, const DecoderFamily& family) {
  const nlohmann::json sizes{{"vocab_size", 32000},     {"hidden_size", 4096},       {"intermediate_size", 11008},
                             {"num_hidden_layers", 32}, {"num_attention_heads", 32}, {"max_position_embeddings", 2048}};
  const nlohmann::json fixed = nlohmann::json::parse(family.fixed);
  for (const auto& entry : fixed.items()) require_setting(given, entry.key(), nlohmann::json::array({entry.value()}));
  for (const char* key : {"use_bidirectional_attention", "attention_chunk_size"}) {
    require_setting(given, key, {false, nullptr});
  }
  require_setting(given, "is_causal", {true, nullptr});
  nlohmann::json json = sizes;
  for (const char* defaults : {family.series_defaults, family.defaults}) json.update(nlohmann::json::parse(defaults));
  json.update(fixed);
  json.update(given);
  for (const auto& size : sizes.items()) {
    TORCH_CHECK(!json[size.key()].is_null(), "the pretrained model's ", size.key(), " is null, but must be a number");
  }
  return json;
}

}  // namespace

DecoderConfig::DecoderConfig(const nlohmann::json& given, const DecoderFamily& family)
    : settings_(with_defaults(given, family)), family_(family) {
  layers = read_size(settings_, "num_hidden_layers", 0, kMaxLayers);
  vocab_size = read_size(settings_, "vocab_size", 0);
  positions = read_size(settings_, "max_position_embeddings", 0);
  mlp_width_ = read_size(settings_, "intermediate_size", 0);
  ties_embeddings = read_flag(settings_, "tie_word_embeddings", false);
  padding_token = read_setting<int64_t>(settings_, "pad_token_id");
  initial_deviation = read_real(settings_, "initializer_range", 0.02);
  block.norm_type(NormType::kRms).eps(read_real(settings_, "rms_norm_eps", 1e-6));
  block.mlp()
      .gated(true)
      .bias(read_flag(settings_, "mlp_bias", false))
      .activation(read_activation(settings_, family.activation_key, family.activation));
  block.attention()
      .embed_dim(read_size(settings_, "hidden_size", 0))
      .num_heads(read_size(settings_, "num_attention_heads", 0))
      .num_kv_heads(read_optional_size(settings_, "num_key_value_heads"))
      .head_dim(read_optional_size(settings_, "head_dim"))
      .bias(read_flag(settings_, "attention_bias", false))
      .dropout(read_real(settings_, "attention_dropout", 0))
      .causal(true)
      .output_projection(true);
  // Without a width of its own, the config is a family's defaults, whose heads follow what a run sets.
  if (given.contains("hidden_size")) resolve_heads();
}

void DecoderConfig::read_rotary(double default_theta) {
  const nlohmann::json scaling = settings_.value("rope_scaling", nlohmann::json());
  block.attention().rotary(
      read_rope_parameters(scaling.empty() ? settings_.value("rope_parameters", nlohmann::json()) : scaling, settings_,
                           read_real(settings_, "rope_theta", default_theta), family_.rotates_fraction));
}

void DecoderConfig::read_rotary_by_layer_type(double full_theta, double sliding_theta) {
  const nlohmann::json scaling = settings_.value("rope_scaling", nlohmann::json());
  block.attention().rotary(read_rope_of_layers(settings_, LayerPattern::kFull, scaling, full_theta));
  sliding_rotary_ = read_rope_of_layers(settings_, LayerPattern::kSliding, {}, sliding_theta);
}

void DecoderConfig::read_window(const LayerPattern& default_layers) {
  window_ = read_setting<int64_t>(settings_, "sliding_window");
  TORCH_CHECK(window_.value_or(1) > 0, "the pretrained model's sliding_window must be positive");
  sliding_layers_ = LayerPattern::read(settings_, LayerPattern::kSliding, layers, default_layers);
}

void DecoderConfig::resolve_heads() {
  FusedAttentionOptions& attention = block.attention();
  if (attention.num_heads() <= 0) return;
  attention.num_kv_heads(attention.num_kv_heads().value_or(attention.num_heads()));
  attention.head_dim(attention.head_dim().value_or(attention.embed_dim() / attention.num_heads()));
}

FusedAttentionOptions DecoderConfig::attention_of(int64_t layer) const {
  FusedAttentionOptions attention = block.attention();
  if (!slides(layer)) return attention;
  if (sliding_rotary_) attention.rotary(sliding_rotary_);
  if (window_) limit_window(attention.window_left(), *window_ - 1);
  return attention;
}

BlockSlot DecoderConfig::mixer_of(int64_t layer, const std::optional<LoraOptions>& adapters,
                                  const at::TensorOptions& placement) const {
  return attention_of(layer).lora(adapters).placement(placement);
}

TransformerBlockOptions DecoderConfig::block_of(int64_t layer, const at::TensorOptions& placement) const {
  TransformerBlockOptions options = block;
  options.attention_slot(mixer_of(layer, lora_under(*this, c10::str("blocks.", layer, ".attention.")), placement));
  options.mlp().hidden_dim(mlp_width_of(layer)).placement(placement);
  options.mlp().lora(lora_under(*this, c10::str("blocks.", layer, ".mlp.")));
  return options;
}

void DecoderConfig::describe(yaml::Fields& model) {
  describe_size(model, "layers", layers, kMaxLayers);
  describe_size(model, "vocab_size", vocab_size);
  describe_size(model, "positions", positions);
  describe_size(model, "mlp_width", mlp_width_);
  model.optional("tie_embeddings", ties_embeddings);
  describe_rate(model, "dropout", block.dropout());
  describe_attention(model, block.attention());
  if (model.is_reading()) resolve_heads();
}

std::vector<std::string> DecoderConfig::fixed_keys() const {
  return with_attention_shapes({"layers", "vocab_size", "mlp_width", "tie_embeddings"});
}

// Rotary positions are written in the older form too, which earlier versions of `transformers` read.
nlohmann::json DecoderConfig::to_json() const {
  const FusedAttentionOptions& attention = block.attention();
  const RotaryOptions rotary = attention.rotary().value_or(RotaryOptions());
  const nlohmann::json rope = rope_parameters_of(rotary, family_.rotates_fraction);
  nlohmann::json json{{"model_type", settings_.at("model_type")},
                      {"architectures", {family_.architecture}},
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
                      {"rope_parameters", rope},
                      {"rope_theta", rotary.theta()},
                      {"rope_scaling", rotary.scaling() == RotaryScaling::kNone ? nlohmann::json() : rope}};
  if (family_.rotates_fraction) json["partial_rotary_factor"] = rotary.fraction();
  if (sliding_rotary_) {
    json["rope_parameters"] = {{LayerPattern::kFull, rope},
                               {LayerPattern::kSliding, rope_parameters_of(*sliding_rotary_)}};
  }
  const nlohmann::json fixed = nlohmann::json::parse(family_.fixed);
  if (!fixed.contains("attention_bias")) json["attention_bias"] = attention.bias();
  for (int64_t layer = 0; layer < layers && !fixed.contains("layer_types"); ++layer) {
    json["layer_types"].push_back(slides(layer) ? LayerPattern::kSliding : LayerPattern::kFull);
  }
  return json;
}

Footprint DecoderConfig::footprint() const {
  Footprint least = blocks_footprint(block.attention(), layers, mlp_width_ * 3 / 2);
  least.parameters += static_cast<double>(vocab_size * width()) * (ties_embeddings ? 1 : 2);
  least.is_made_on_host = false;
  least.size_keys = "model.attention.embed_dim, model.layers, model.mlp_width or model.vocab_size";
  return least;
}

WeightRules DecoderConfig::mixer_rules(int64_t layer) const {
  const FusedAttentionOptions attention = attention_of(layer);
  WeightRules rules;
  WeightRule packed{"attention.qkv"};
  const auto add_part = [&](const std::string& name, int64_t part_heads) {
    rules.push_back({"attention.lora." + name, {"self_attn." + name + "_proj"}});
    packed.theirs.push_back(rules.back().theirs[0]);
    packed.shares.push_back(part_heads);
  };
  const int64_t key_heads = attention.num_kv_heads().value_or(heads());
  add_part(family_.packs_projections ? "qkv" : "q", attention.output_gate() ? 2 * heads() : heads());
  if (attention.keys_from()) {
    packed.ours = "attention.q";
  } else if (!family_.packs_projections) {
    add_part("k", key_heads);
    if (!attention.keys_as_values()) add_part("v", key_heads);
  }
  rules.insert(rules.end(), {{"attention.lora.out", {"self_attn.o_proj"}},
                             packed,
                             {"attention.out", {"self_attn.o_proj"}},
                             {"attention", {"self_attn"}}});
  return rules;
}

WeightRules DecoderConfig::layer_rules(int64_t layer) const {
  WeightRules rules = mixer_rules(layer);
  WeightRule expand{"mlp.expand"};
  for (const std::string part : family_.packs_projections ? std::vector{"gate_up"} : std::vector{"gate", "up"}) {
    expand.theirs.push_back("mlp." + part + "_proj");
    rules.push_back({"mlp.lora." + part, {expand.theirs.back()}});
  }
  const bool is_pre_norm = block.norm_placement() == NormPlacement::kPre;
  rules.insert(rules.end(), {{"mlp.lora.down", {"mlp.down_proj"}},
                             expand,
                             {"mlp.contract", {"mlp.down_proj"}},
                             {"attention_norm", {"input_layernorm"}},
                             {"attention_output_norm", {"post_attention_layernorm"}},
                             {"mlp_norm", {is_pre_norm ? "post_attention_layernorm" : "pre_feedforward_layernorm"}},
                             {"mlp_output_norm", {"post_feedforward_layernorm"}}});
  return rules;
}

WeightRules DecoderConfig::weight_rules() const {
  WeightRules rules{{"tokens", {"model.embed_tokens"}}, {"norm", {"model.norm"}}, {"head", {"lm_head.weight"}}};
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::string number = std::to_string(layer) + ".";
    for (WeightRule& rule : layer_rules(layer)) {
      rule.ours.insert(0, "blocks." + number);
      for (std::string& name : rule.theirs) name.insert(0, "model.layers." + number);
      rules.push_back(std::move(rule));
    }
  }
  return rules;
}

}  // namespace heddle::models
