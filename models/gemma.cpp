// Gemma 2 and Gemma 3's text model (Gemma Team, 2024 and 2025): sandwich norms that multiply by 1 + weight, and a
// sliding window in most layers. Gemma 2 caps its scores. Gemma 3 has QK-norm, and other angles in its sliding layers.

#include <heddle/models/gemma.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>

#include <cmath>

namespace heddle::models {
namespace {

constexpr DecoderFamily kGemma2 =
    gemma_family("Gemma2ForCausalLM",
                 /*defaults=*/R"({"vocab_size": 256000, "num_hidden_layers": 26, "sliding_window": 4096,
      "max_position_embeddings": 8192, "final_logit_softcapping": 30, "attn_logit_softcapping": 50})",
                 /*fixed=*/R"({"mlp_bias": false})");

constexpr DecoderFamily kGemma3 =
    gemma_family("Gemma3ForCausalLM",
                 /*defaults=*/R"({"vocab_size": 262208, "num_hidden_layers": 26, "sliding_window": 4096,
      "max_position_embeddings": 131072})",
                 /*fixed=*/R"({"mlp_bias": false, "attn_logit_softcapping": null})");

class Gemma2Or3Config : public GemmaConfig {
 public:
  explicit Gemma2Or3Config(const nlohmann::json& json) : GemmaConfig(json, is_gemma2(json) ? kGemma2 : kGemma3) {
    block.norm_type(NormType::kZeroCenteredRms);
    block.attention().scale(1 / std::sqrt(read_real(settings_, "query_pre_attn_scalar", 256)));
    if (is_gemma2(json)) {
      block.attention().softcap(read_real(settings_, "attn_logit_softcapping", 0));
      read_rotary(1e4);
    } else {
      block.attention().qk_norm(block.norm_type()).qk_norm_eps(block.eps());
      read_rotary_by_layer_type(read_real(json, "rope_theta", 1e6), read_real(json, "rope_local_base_freq", 1e4));
    }
    read_window(LayerPattern::all_but(-1, is_gemma2(json) ? 2 : read_size(json, "sliding_window_pattern", 6)));
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    const FusedAttentionOptions& attention = block.attention();
    nlohmann::json json = DecoderConfig::to_json();
    json["query_pre_attn_scalar"] = std::llround(std::pow(attention.scale().value_or(1), -2));
    if (is_gemma2(json)) {
      json["attn_logit_softcapping"] =
          attention.softcap() != 0 ? nlohmann::json(attention.softcap()) : nlohmann::json();
    } else {
      json["rope_local_base_freq"] = json["rope_parameters"][LayerPattern::kSliding]["rope_theta"].get<double>();
    }
    return json;
  }

 private:
  static bool is_gemma2(const nlohmann::json& json) { return json.at("model_type") == "gemma2"; }
};

}  // namespace

std::unique_ptr<Config> read_gemma_config(const nlohmann::json& json) {
  return std::make_unique<Gemma2Or3Config>(json);
}

}  // namespace heddle::models
