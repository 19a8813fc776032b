#include <heddle/models/config_file.h>
#include <heddle/models/multimodal.h>
#include <heddle/models/settings.h>

#include <array>

namespace heddle::models {
namespace {

struct Multimodal {
  const char* model_type;
  const char* text_family;
  const char* architecture;
  /// Whether AutoModelForCausalLM makes the whole model. Otherwise it makes the text model alone.
  bool is_made_whole;
  const char* ignored_key = nullptr;  ///< a setting of the text model that the whole model does not apply
};

constexpr std::array kMultimodalModels{
    Multimodal{"gemma3", "gemma3_text", "Gemma3ForConditionalGeneration", true, "final_logit_softcapping"},
    Multimodal{"gemma4", "gemma4_text", "Gemma4ForConditionalGeneration", true},
    Multimodal{"qwen3_5", "qwen3_5_text", "Qwen3_5ForConditionalGeneration", false},
};

// The keys that speak of the whole folder, and so lie outside `text_config`.
constexpr std::array kOuterKeys{kOwnKey, "quantization_config", "transformers_weights"};

constexpr const char* kTieKey = "tie_word_embeddings";

const Multimodal* find_multimodal(const nlohmann::json& config) {
  const auto* const found = std::ranges::find_if(kMultimodalModels, [&](const Multimodal& model) {
    return config.contains("model_type") && config["model_type"] == model.model_type;
  });
  return found != kMultimodalModels.end() ? found : nullptr;
}

}  // namespace

nlohmann::json text_config_of(const nlohmann::json& config) {
  const Multimodal* const model = find_multimodal(config);
  if (model == nullptr) return config;
  nlohmann::json text = config.value("text_config", nlohmann::json());
  TORCH_CHECK(text.is_object() || text.is_null(), "the pretrained model's text_config must be a JSON object");
  require_setting(text, "model_type", nlohmann::json::array({model->text_family}));
  text["model_type"] = model->text_family;
  if (model->ignored_key != nullptr) text.erase(model->ignored_key);
  for (const char* key : kOuterKeys) {
    if (config.contains(key)) text[key] = config[key];
  }
  // The whole model has the output layer, so its key ties that. The text model's key counts too if it is made alone.
  text[kTieKey] =
      read_flag(config, kTieKey, model->is_made_whole) || (!model->is_made_whole && read_flag(text, kTieKey, false));
  return text;
}

nlohmann::json with_text_config(nlohmann::json config, nlohmann::json text) {
  const Multimodal* const model = find_multimodal(config);
  if (model == nullptr) return text;
  config.emplace("architectures", nlohmann::json::array({model->architecture}));
  config.erase("torch_dtype");
  for (const char* key : {"dtype", kTieKey}) {
    if (text.contains(key)) config[key] = text[key];
  }
  for (const char* key : kOuterKeys) {
    config.erase(key);
    if (text.contains(key)) config[key] = text[key];
    text.erase(key);
  }
  text.erase("architectures");
  config["text_config"] = text;
  return config;
}

std::string_view text_prefix_of(const nlohmann::json& config) {
  const Multimodal* const model = find_multimodal(config);
  return model != nullptr && model->is_made_whole ? "model.language_model." : "model.";
}

}  // namespace heddle::models
