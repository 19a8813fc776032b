// SmolLM3 (Bakouch et al., 2025) is Llama with no rotation in some layers, by default in every fourth.

#include <heddle/models/decoder_config.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>

namespace heddle::models {
namespace {

constexpr DecoderFamily kSmolLm3{
    .architecture = "SmolLM3ForCausalLM",
    .defaults = R"({"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
                    "num_key_value_heads": 4, "max_position_embeddings": 32768, "pad_token_id": 128004,
                    "tie_word_embeddings": true})"};

// Despite its name, `no_rope_layers` has a 1 for each layer that rotates.
LayerPattern layers_without_rotation(const nlohmann::json& json, int64_t layers) {
  const nlohmann::json marks = json.value("no_rope_layers", nlohmann::json());
  if (marks.is_null()) {
    std::vector<bool> period(read_size(json, "no_rope_layer_interval", 4));
    period.back() = true;
    return LayerPattern(period);
  }
  TORCH_CHECK(marks.is_array() && std::ssize(marks) >= layers,
              "the pretrained model's no_rope_layers must have an entry for each of its ", layers, " layers");
  std::vector<bool> period;
  for (const nlohmann::json& mark : marks) {
    require_setting({{"no_rope_layers", mark}}, "no_rope_layers", {0, 1});
    period.push_back(mark == 0);
  }
  return LayerPattern(period);
}

class SmolLm3Config : public DecoderConfig {
 public:
  explicit SmolLm3Config(const nlohmann::json& json)
      : DecoderConfig(json, kSmolLm3), unrotated_(layers_without_rotation(json, layers)) {
    read_rotary(2e6);
    const bool has_window =
        read_flag(json, "use_sliding_window", false) && read_setting<int64_t>(json, "sliding_window");
    read_window(has_window ? unrotated_ : LayerPattern());
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    nlohmann::json json = DecoderConfig::to_json();
    for (int64_t layer = 0; layer < layers; ++layer)
      json["no_rope_layers"].push_back(unrotated_.contains(layer) ? 0 : 1);
    json["sliding_window"] = or_null(window_);
    return json;
  }

 private:
  [[nodiscard]] FusedAttentionOptions attention_of(int64_t layer) const override {
    FusedAttentionOptions attention = DecoderConfig::attention_of(layer);
    if (unrotated_.contains(layer)) attention.rotary(std::nullopt);
    return attention;
  }

  LayerPattern unrotated_;
};

}  // namespace

std::unique_ptr<Config> read_smollm3_config(const nlohmann::json& json) {
  return std::make_unique<SmolLm3Config>(json);
}

}  // namespace heddle::models
