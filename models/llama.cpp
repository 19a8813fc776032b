// Llama (Touvron et al., 2023), and the families that differ from it only in their settings: Mistral, Qwen2 and Qwen3.

#include <heddle/models/decoder_config.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>

namespace heddle::models {
namespace {

constexpr DecoderFamily kLlama{.architecture = "LlamaForCausalLM",
                               .fixed = R"({"sliding_window": null, "layer_types": null})"};
constexpr DecoderFamily kMistral{
    .architecture = "MistralForCausalLM",
    .defaults = R"({"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                    "sliding_window": 4096})",
    .fixed = R"({"attention_bias": false, "mlp_bias": false, "layer_types": null})"};
constexpr DecoderFamily kQwen2{
    .architecture = "Qwen2ForCausalLM",
    .defaults = R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                    "max_position_embeddings": 32768, "sliding_window": 4096})",
    .fixed = R"({"attention_bias": true, "mlp_bias": false})"};
constexpr DecoderFamily kQwen3{
    .architecture = "Qwen3ForCausalLM",
    .defaults = R"({"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "head_dim": 128,
                    "max_position_embeddings": 32768, "sliding_window": 4096})",
    .fixed = R"({"mlp_bias": false})"};

struct LlamaConfig : DecoderConfig {
  explicit LlamaConfig(const nlohmann::json& json)
      : DecoderConfig(json, json.at("model_type") == "mistral" ? kMistral : kLlama) {
    read_rotary(1e4);
    read_window(LayerPattern({true}));
  }
};

struct QwenConfig : DecoderConfig {
  explicit QwenConfig(const nlohmann::json& json)
      : DecoderConfig(json, json.at("model_type") == "qwen2" ? kQwen2 : kQwen3) {
    if (json.at("model_type") == "qwen2") {
      block.attention().output_bias(false);
    } else {
      block.attention().qk_norm(NormType::kRms).qk_norm_eps(block.eps());
    }
    read_rotary(1e4);
    if (!read_flag(settings_, "use_sliding_window", false)) settings_["sliding_window"] = nullptr;
    read_window(LayerPattern({!settings_["sliding_window"].is_null()},
                             read_setting<int64_t>(settings_, "max_window_layers").value_or(28)));
  }
};

}  // namespace

std::unique_ptr<Config> read_llama_config(const nlohmann::json& json) { return std::make_unique<LlamaConfig>(json); }
std::unique_ptr<Config> read_qwen_config(const nlohmann::json& json) { return std::make_unique<QwenConfig>(json); }

}  // namespace heddle::models
