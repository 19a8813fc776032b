#include <heddle/core/files.h>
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

constexpr std::array kFamilies{
    Family{"gpt2", read_gpt2_config},         Family{"llama", read_llama_config},
    Family{"mistral", read_llama_config},     Family{"qwen2", read_llama_config},
    Family{"qwen3", read_llama_config},       Family{"gemma2", read_llama_config},
    Family{"gemma3_text", read_llama_config}, Family{"bert", read_bert_config},
    Family{"roberta", read_bert_config},      Family{"xlm-roberta", read_bert_config},
    Family{"distilbert", read_bert_config},   Family{"heddle_autoencoder", read_conv_autoencoder_config},
};

const Family& family_of(const std::string& model_type) {
  return *std::ranges::find(kFamilies, model_type, &Family::model_type);
}

// The entries of `map` that `other` lacks or has otherwise. A backend changes how attention is computed, but not what.
yaml::Node entries_unlike(const yaml::Node& map, const yaml::Node& other) {
  yaml::Node rest(yaml::Node::Kind::kMap);
  for (const yaml::Node& entry : map.children()) {
    const yaml::Node* same = other.find(entry.key());
    if (entry.key() == "backend" || (same != nullptr && same->dump() == entry.dump())) continue;
    if (same == nullptr || same->kind() != yaml::Node::Kind::kMap) {
      rest.set(entry.key(), entry);
    } else if (const yaml::Node inner = entries_unlike(entry, *same); !inner.children().empty()) {
      rest.set(entry.key(), inner);
    }
  }
  return rest;
}

}  // namespace

nlohmann::json read_config_file(const std::filesystem::path& file) {
  constexpr uint64_t kMaxBytes = 1U << 26U;
  nlohmann::json json = nlohmann::json::parse(read_file(file, kMaxBytes), nullptr, /*allow_exceptions=*/false);
  TORCH_CHECK(json.is_object(), file.string(), " is not valid JSON");
  return json;
}

template <typename Kind>
std::vector<std::string> families_of() {
  std::vector<std::string> model_types;
  for (const Family& family : kFamilies) {
    if (dynamic_cast<Kind*>(family.defaults().get()) != nullptr) model_types.emplace_back(family.model_type);
  }
  return model_types;
}

template <typename Kind>
std::unique_ptr<Kind> read_config(const nlohmann::json& json) {
  const std::vector<std::string> model_types = families_of<Kind>();
  require_setting(json, "model_type", model_types);
  require_setting(json, "quantization_config", nlohmann::json::array({nullptr}));
  nlohmann::json typed = json;
  typed.emplace("model_type", model_types.front());
  return std::unique_ptr<Kind>(static_cast<Kind*>(family_of(typed["model_type"]).read(typed).release()));
}

template std::vector<std::string> families_of<LanguageModelConfig>();
template std::vector<std::string> families_of<ClassifierConfig>();
template std::vector<std::string> families_of<AutoencoderConfig>();
template std::unique_ptr<LanguageModelConfig> read_config(const nlohmann::json&);
template std::unique_ptr<ClassifierConfig> read_config(const nlohmann::json&);
template std::unique_ptr<AutoencoderConfig> read_config(const nlohmann::json&);

yaml::Node settings_of(Config& config) {
  return yaml::write([&](yaml::Fields& model) { config.describe(model); });
}

yaml::Node default_settings_of(const Config& config) {
  return settings_of(*family_of(config.to_json().at("model_type")).defaults());
}

yaml::Node settings_beyond_json(Config& config) {
  const nlohmann::json json = config.to_json();
  return entries_unlike(settings_of(config), settings_of(*family_of(json.at("model_type")).read(json)));
}

}  // namespace heddle::models
