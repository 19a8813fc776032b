// Olmo 3 (Team Olmo, 2025) has norms only on each branch's output, QK-norm over all heads together, and a sliding
// window in three layers of four.

#include <heddle/models/decoder_config.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>

namespace heddle::models {
namespace {

constexpr DecoderFamily kOlmo3{
    .architecture = "Olmo3ForCausalLM",
    .defaults = R"({"vocab_size": 50304, "rms_norm_eps": 1e-5, "sliding_window": 4096, "pad_token_id": 1})",
    .fixed = R"({"mlp_bias": false, "clip_qkv": null})"};

struct Olmo3Config : DecoderConfig {
  explicit Olmo3Config(const nlohmann::json& json) : DecoderConfig(json, kOlmo3) {
    constexpr double kTheta = 5e5;
    block.norm_placement(NormPlacement::kOutput);
    block.attention().qk_norm(NormType::kRms).qk_norm_eps(block.eps()).qk_norm_across_heads(true);
    // `transformers` gives the older `rope_theta` only to the full layers.
    read_rotary_by_layer_type(read_real(json, "rope_theta", kTheta), kTheta);
    read_window(LayerPattern::all_but(-1, 4));
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    nlohmann::json json = DecoderConfig::to_json();
    json["sliding_window"] = or_null(window_);
    return json;
  }
};

}  // namespace

std::unique_ptr<Config> read_olmo3_config(const nlohmann::json& json) { return std::make_unique<Olmo3Config>(json); }

}  // namespace heddle::models
