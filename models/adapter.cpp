#include <heddle/core/files.h>
#include <heddle/models/adapter.h>
#include <heddle/models/config_file.h>
#include <torch/torch.h>

#include <set>

namespace heddle::models {
namespace {

constexpr std::string_view kDown = ".lora_A.weight";
constexpr std::string_view kUp = ".lora_B.weight";

WeightRules adapter_rules(const Config& config) {
  WeightRules rules = config.weight_rules();
  std::erase_if(rules, [](const WeightRule& rule) { return rule.ours.find(".lora.") == std::string::npos; });
  return rules;
}

bool is_targeted(const WeightRule& rule, const std::string& target) { return rule.theirs[0].ends_with('.' + target); }

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

bool stores_inputs_first(const Model& model) {
  return std::ranges::count(model.weight_rules, Orientation::kInOut, &WeightRule::orientation) > 0;
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

bool is_token_row(const std::string& name) {
  return module_of(name) == LanguageModel::kTrainableTokens || module_of(name) == LanguageModel::kTrainableHead;
}

// Returns a name as the model has it that `transformers` makes, where the text model may be one of several parts.
std::string in_whole_model(const Model& model, const std::string& name) {
  constexpr std::string_view kOwnPrefix = "model.";
  return name.starts_with(kOwnPrefix) ? model.text_prefix + name.substr(kOwnPrefix.size()) : name;
}

std::string peft_name(const Model& model, const std::string& name) {
  return "base_model.model." + in_whole_model(model, name);
}

// Returns the tensor `name` among `all`, with its adapter or its trained rows in it.
torch::Tensor merged_weight(const Model& model, const LazyTensors& all, const std::string& name, at::ScalarType type) {
  const torch::NoGradGuard no_grad;
  torch::Tensor weight = all.at(name).read();
  if (model.lora && name.ends_with(".weight") && all.contains(c10::str(module_of(name), kDown))) {
    const torch::Tensor a = all.at(c10::str(module_of(name), kDown)).read();
    const torch::Tensor b = all.at(c10::str(module_of(name), kUp)).read();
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

}  // namespace

void describe_lora(yaml::Fields& model, Config& config) {
  if (adapter_rules(config).empty()) return;
  model.optional_section("lora", config.lora, [&](yaml::Fields& fields, LoraOptions& lora) {
    describe(fields, lora);
    const std::string fault = fault_of_targets(config);
    fields.check(fault.empty(), "targets", fault);
  });
  std::optional<std::string> format = config.quantize ? std::optional("nf4") : std::nullopt;
  model.optional("quantize", format);
  model.check(format.value_or("nf4") == "nf4", "quantize", "must be nf4, or null");
  model.check(!format || config.lora, "quantize", "needs model.lora, since a quantized weight does not train");
  config.quantize = format ? std::optional(WeightFormat::kNf4) : std::nullopt;
}

std::string fault_of_targets(const Config& config) {
  if (!config.lora) return "";
  const WeightRules rules = adapter_rules(config);
  std::set<std::string> names;
  for (const WeightRule& rule : rules) names.insert(last_part(rule.theirs[0]));
  for (const std::string& target : config.lora->targets().value_or(std::vector<std::string>())) {
    if (std::ranges::any_of(rules, [&](const WeightRule& rule) { return is_targeted(rule, target); })) continue;
    return c10::str("'", target, "' is none of this model's projections: ", c10::Join(", ", names));
  }
  return "";
}

std::optional<LoraOptions> lora_under(const Config& config, const std::string& prefix) {
  if (!config.lora) return std::nullopt;
  const std::optional<std::vector<std::string>>& wanted = config.lora->targets();
  std::vector<std::string> targets;
  for (const WeightRule& rule : adapter_rules(config)) {
    const bool is_wanted =
        !wanted || std::ranges::any_of(*wanted, [&](const std::string& target) { return is_targeted(rule, target); });
    if (is_wanted && rule.ours.starts_with(prefix)) targets.push_back(last_part(rule.ours));
  }
  return targets.empty() ? std::nullopt : std::optional(LoraOptions(*config.lora).targets(targets));
}

bool is_adapter_weight(const std::string& name) {
  return name.ends_with(kDown) || name.ends_with(kUp) || is_token_row(name);
}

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

void save_adapter(const Model& model, const std::filesystem::path& folder, const std::optional<std::string>& base,
                  const nlohmann::json& settings) {
  if (!model.lora) throw std::invalid_argument("save_adapter: the model has no LoRA");
  TensorMap trained;
  for (const auto& parameter : model.named_parameters()) {
    if (is_token_row(parameter.key())) continue;
    if (parameter->requires_grad() || is_adapter_weight(parameter.key())) trained[parameter.key()] = *parameter;
  }
  TensorMap tensors;
  std::set<std::string> adapted;
  std::set<std::string> whole;  // These modules train as they are, as a classifier's head does.
  for (const auto& [name, tensor] : export_weights(trained, model.weight_rules)) {
    tensors[peft_name(model, name)] = tensor;
    if (name.ends_with(kDown)) adapted.insert(in_whole_model(model, name.substr(0, name.size() - kDown.size())));
    if (is_adapter_weight(name)) continue;
    // peft always takes the whole of `classifier`, which has two layers in RoBERTa.
    whole.insert(name.starts_with("classifier.") ? "classifier" : in_whole_model(model, module_of(name)));
  }
  const bool is_language_model = dynamic_cast<const LanguageModel*>(&model) != nullptr;
  nlohmann::json config{{"peft_type", settings.empty() ? "LORA" : "HEDDLE_LORA"},
                        {"task_type", is_language_model ? "CAUSAL_LM" : "SEQ_CLS"},
                        {"base_model_name_or_path", base ? nlohmann::json(*base) : nlohmann::json()},
                        {"r", model.lora->rank()},
                        {"lora_alpha", model.lora->alpha_or_default()},
                        {"lora_dropout", model.lora->dropout()},
                        {"target_modules", adapted},
                        {"modules_to_save", whole.empty() ? nlohmann::json() : nlohmann::json(whole)},
                        {"fan_in_fan_out", stores_inputs_first(model)},
                        {"bias", "none"},
                        {"inference_mode", true}};
  if (!settings.empty()) config[kOwnKey]["model"] = settings;
  for (const auto& [name, rows] : model.trainable_tokens) {
    config["trainable_token_indices"][in_whole_model(model, module_of(name))] = rows->tokens;
    tensors[peft_name(model, module_of(name) + ".token_adapter.trainable_tokens_delta")] =
        torch::stack(rows->parameters()).detach();
  }
  save_safetensors(tensors, folder / "adapter_model.safetensors");
  write_file(folder / "adapter_config.json", config.dump(2) + "\n");
}

}  // namespace heddle::models
