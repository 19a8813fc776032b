// Phi-3 and Phi-4 (Abdin et al., 2024) are Llama with packed projections, partial rotation and LongRoPE.

#include <heddle/models/decoder_config.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>

namespace heddle::models {
namespace {

constexpr DecoderFamily kPhi3{
    .architecture = "Phi3ForCausalLM",
    .defaults = R"({"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
                    "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "pad_token_id": 32000})",
    .fixed = R"({"attention_bias": false, "mlp_bias": false, "lm_head_bias": false, "layer_types": null})",
    .rotates_fraction = true,
    .packs_projections = true};

// Early checkpoints call LongRoPE "su" or "yarn".
nlohmann::json with_longrope_named(nlohmann::json json) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (!json.contains(key) || !json[key].is_object()) continue;
    const nlohmann::json type = json[key].value("rope_type", json[key].value("type", nlohmann::json()));
    if (type == "su" || type == "yarn") json[key]["rope_type"] = "longrope";
  }
  return json;
}

struct Phi3Config : DecoderConfig {
  explicit Phi3Config(const nlohmann::json& json) : DecoderConfig(with_longrope_named(json), kPhi3) {
    block.dropout(read_real(json, "resid_pdrop", 0));
    read_rotary(1e4);
    if (std::optional<RotaryOptions>& rotary = block.attention().rotary()) rotary->per_sequence(true);
    read_window(LayerPattern({true}));
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    constexpr const char* kKey = "original_max_position_embeddings";
    nlohmann::json json = DecoderConfig::to_json();
    // The outer key has a default, and outranks the one in `rope_parameters`.
    json[kKey] = json["rope_parameters"].value(kKey, settings_.at(kKey));
    json["resid_pdrop"] = block.dropout();
    json["sliding_window"] = or_null(window_);
    return json;
  }
};

}  // namespace

std::unique_ptr<Config> read_phi3_config(const nlohmann::json& json) { return std::make_unique<Phi3Config>(json); }

}  // namespace heddle::models
