#include <heddle/models/multimodal.h>
#include <heddle/models/registry.h>
#include <heddle/models/settings.h>

#include <algorithm>
#include <array>

namespace heddle::models {
namespace {

struct Family {
  std::string_view model_type;
  std::unique_ptr<Config> (*read)(const nlohmann::json&);

  [[nodiscard]] std::unique_ptr<Config> defaults() const { return read({{"model_type", model_type}}); }
};

// clang-format off
constexpr std::array kFamilies{
    Family{"gpt2", read_gpt2_config},
    Family{"llama", read_llama_config},
    Family{"mistral", read_llama_config},
    Family{"qwen2", read_qwen_config},
    Family{"qwen3", read_qwen_config},
    Family{"qwen3_5_text", read_qwen3_5_config},
    Family{"gemma2", read_gemma_config},
    Family{"gemma3_text", read_gemma_config},
    Family{"gemma4_text", read_gemma4_config},
    Family{"smollm3", read_smollm3_config},
    Family{"phi3", read_phi3_config},
    Family{"olmo3", read_olmo3_config},
    Family{"bert", read_bert_config},
    Family{"roberta", read_bert_config},
    Family{"xlm-roberta", read_bert_config},
    Family{"distilbert", read_bert_config},
    Family{"modernbert", read_modernbert_config},
    Family{"heddle_autoencoder", read_conv_autoencoder_config},
};
// clang-format on

const Family& family_of(const std::string& model_type) {
  return *std::ranges::find(kFamilies, model_type, &Family::model_type);
}

// Gemma 4 has a flag for its experts. Other families have only their number, under one of several names.
void refuse_experts(const nlohmann::json& json) {
  const nlohmann::json type = json.value("model_type", nlohmann::json());
  const nlohmann::json text = json.value("text_config", json);
  const bool is_known =
      type.is_string() && std::ranges::count(kFamilies, type.get<std::string>(), &Family::model_type) > 0;
  const auto refuse = [&](const char* key) {
    TORCH_CHECK(false, "the pretrained model's model_type is ", type.dump(), " and its ", key, " is ", text[key].dump(),
                ": it is a mixture of experts, which Heddle does not implement");
  };
  if (read_flag(text, "enable_moe_block", false)) refuse("enable_moe_block");
  if (is_known || text.contains("enable_moe_block")) return;
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}) {
    if (text.contains(key) && text[key].is_number() && text[key] > 1) refuse(key);
  }
}

}  // namespace

template <typename Kind>
std::vector<std::string> families_of() {
  std::vector<std::string> model_types;
  for (const Family& family : kFamilies) {
    if (dynamic_cast<Kind*>(family.defaults().get()) != nullptr) model_types.emplace_back(family.model_type);
  }
  return model_types;
}

template <typename Kind>
std::unique_ptr<Kind> read_config(const nlohmann::json& given) {
  const nlohmann::json json = text_config_of(given);
  const std::vector<std::string> model_types = families_of<Kind>();
  refuse_experts(json);
  require_setting(json, "model_type", model_types);
  require_setting(json, "quantization_config", nlohmann::json::array({nullptr}));
  if (json.value("model_type", nlohmann::json()) != "gemma4_text") {
    require_setting(json, "per_layer_config", {nlohmann::json::object(), nullptr});
  }
  require_setting(json, "transformers_weights", {"model.safetensors", "model.safetensors.index.json", nullptr});
  nlohmann::json typed = json;
  typed.emplace("model_type", model_types.front());
  std::unique_ptr<Config> config = family_of(typed["model_type"]).read(typed);
  config->text_prefix = text_prefix_of(given);
  if (const nlohmann::json& own = typed[kOwnKey]; own.contains("model") && !own["model"].empty()) {
    yaml::read(yaml::parse(own["model"].dump(), "config.json"), [&](yaml::Fields& model) { config->describe(model); });
  }
  return std::unique_ptr<Kind>(static_cast<Kind*>(config.release()));
}

template std::vector<std::string> families_of<LanguageModelConfig>();
template std::vector<std::string> families_of<ClassifierConfig>();
template std::vector<std::string> families_of<AutoencoderConfig>();
template std::unique_ptr<Config> read_config(const nlohmann::json&);
template std::unique_ptr<LanguageModelConfig> read_config(const nlohmann::json&);
template std::unique_ptr<ClassifierConfig> read_config(const nlohmann::json&);
template std::unique_ptr<AutoencoderConfig> read_config(const nlohmann::json&);

yaml::Node settings_of(Config& config) {
  return yaml::write([&](yaml::Fields& model) { config.describe(model); });
}

yaml::Node default_settings_of(const Config& config) {
  return settings_of(*family_of(config.to_json().at("model_type")).defaults());
}

}  // namespace heddle::models
