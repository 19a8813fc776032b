#include <heddle/core/files.h>
#include <heddle/models/adapter.h>
#include <heddle/models/config_file.h>
#include <heddle/models/differences.h>
#include <heddle/models/multimodal.h>
#include <heddle/models/saving.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

// Returns the tensor `name` among `all`, with its adapter or its trained rows in it.
torch::Tensor merged_weight(const Model& model, const LazyTensors& all, const std::string& name, at::ScalarType type) {
  const torch::NoGradGuard no_grad;
  torch::Tensor weight = all.at(name).read();
  if (model.lora && name.ends_with(".weight") && all.contains(c10::str(module_of(name), kLoraA))) {
    const torch::Tensor a = all.at(c10::str(module_of(name), kLoraA)).read();
    const torch::Tensor b = all.at(c10::str(module_of(name), kLoraB)).read();
    const double scale = model.lora->alpha_or_default() / static_cast<double>(model.lora->rank());
    weight = weight.to(torch::kFloat, /*non_blocking=*/false, /*copy=*/true);
    stores_inputs_first(model) ? weight.addmm_(a.t(), b.t(), 1, scale) : weight.addmm_(b, a, 1, scale);
  }
  const torch::Tensor rounded = weight.to(type);
  TORCH_CHECK(type != torch::kHalf || rounded.isinf().equal(weight.isinf()), name,
              " overflows float16; save the model in bfloat16 or float32");
  const auto rows = model.trainable_tokens.find(name);
  return rows == model.trainable_tokens.end() ? rounded : rows->second->written_into(rounded);
}

// An old alias in config.json could outrank a key of `to_json`, which writes again those that its family has.
nlohmann::json without_aliases(nlohmann::json json) {
  for (const char* alias :
       {"torch_dtype", "num_labels", "_num_labels", "original_max_position_embeddings", "partial_rotary_factor",
        "transformers_weights", "num_hidden_layers", "hidden_size", "num_attention_heads", "max_position_embeddings"}) {
    json.erase(alias);
  }
  return json;
}

}  // namespace

LazyTensors merged_weights(const Model& model, std::optional<at::ScalarType> type) {
  const auto all = std::make_shared<const LazyTensors>(unrounded_weights(model, model.weight_rules, model.originals));
  LazyTensors merged;
  for (const auto& [name, weight] : *all) {
    if (is_adapter_weight(name)) continue;
    const at::ScalarType saved =
        weight.like.is_floating_point() ? type.value_or(model.form.type_of(name)) : weight.like.scalar_type();
    merged[name] = {weight.like.sizes(), saved,
                    [&model, all, key = name, saved] { return merged_weight(model, *all, key, saved); }};
  }
  return model.form.whole_with(merged);
}

nlohmann::json save_model(const Model& model, Config& config, const ModelFiles& files,
                          std::optional<at::ScalarType> type, const std::filesystem::path& folder) {
  const LazyTensors weights = merged_weights(model, type);
  nlohmann::json text = without_aliases(text_config_of(files.source));
  text.update(config.to_json());
  text.update(files.additions);
  text["dtype"] = c10::getDtypeNames(type.value_or(model.form.type())).first;
  text[kOwnKey]["model"] = settings_beyond_json(config);
  nlohmann::json lacking = settings_that_differ(config, text);
  // The checkpoint may have untied the tables.
  if (CheckpointForm::text_model_of(weights).contains("lm_head.weight")) text["tie_word_embeddings"] = false;
  nlohmann::json whole = with_text_config(files.source, text);
  if (!lacking.empty()) seal(whole);

  stream_safetensors(weights, folder / kWeightsFile);
  for (const auto& [name, content] : files.text_files) write_file(folder / name, content);
  write_file(folder / kConfigFile, whole.dump(2) + "\n");
  return lacking;
}

}  // namespace heddle::models
