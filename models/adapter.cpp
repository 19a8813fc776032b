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

// The original serves only while it still rounds to the weight, since its file or the weight may have been changed.
torch::Tensor unrounded(const Model& model, const std::string& name, const torch::Tensor& weight) {
  const auto original = model.originals.find(name);
  if (original == model.originals.end() || original->second.like.scalar_type() == weight.scalar_type()) return weight;
  const torch::Tensor exact = original->second.read().to(weight.device());
  return exact.to(weight.scalar_type()).equal(weight) ? exact : weight;
}

}  // namespace

void describe_lora(yaml::Fields& model, Config& config) {
  if (adapter_rules(config).empty()) return;
  model.optional_section("lora", config.lora, [&](yaml::Fields& fields, LoraOptions& lora) {
    describe(fields, lora);
    const std::string fault = fault_of_targets(config);
    fields.check(fault.empty(), "targets", fault);
  });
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

LazyTensors merged_weights(const Model& model) {
  const TensorMap all = export_weights(model, model.weight_rules);
  const double scale = model.lora ? model.lora->alpha_or_default() / static_cast<double>(model.lora->rank()) : 0;
  LazyTensors merged;
  for (const auto& entry : all) {
    const auto& [name, weight] = entry;
    if (is_adapter_weight(name)) continue;
    const std::string layer = module_of(name);
    const bool is_adapted = name.ends_with(".weight") && all.contains(c10::str(layer, kDown));
    torch::Tensor left = is_adapted ? all.at(c10::str(layer, kUp)) : torch::Tensor();
    torch::Tensor right = is_adapted ? all.at(c10::str(layer, kDown)) : torch::Tensor();
    if (is_adapted && stores_inputs_first(model)) std::tie(left, right) = std::pair(right.t(), left.t());
    const torch::ScalarType type = weight.is_floating_point() ? torch::kFloat : weight.scalar_type();
    const auto merge = [&model, entry, left, right, scale, type] {
      const torch::NoGradGuard no_grad;
      const torch::Tensor base = unrounded(model, entry.first, entry.second).to(type);
      if (left.defined()) return base.addmm(left, right, 1, scale);
      const auto rows = model.trainable_tokens.find(entry.first);
      return rows == model.trainable_tokens.end() ? base : rows->second->written_into(base);
    };
    merged[name] = {weight.sizes(), type, merge};
  }
  return merged;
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
    tensors["base_model.model." + name] = tensor;
    if (name.ends_with(kDown)) adapted.insert(name.substr(0, name.size() - kDown.size()));
    // peft always takes the whole of `classifier`, which has two layers in RoBERTa.
    if (!is_adapter_weight(name)) whole.insert(name.starts_with("classifier.") ? "classifier" : module_of(name));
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
    config["trainable_token_indices"][module_of(name)] = rows->tokens;
    tensors["base_model.model." + module_of(name) + ".token_adapter.trainable_tokens_delta"] =
        torch::stack(rows->parameters()).detach();
  }
  save_safetensors(tensors, folder / "adapter_model.safetensors");
  write_file(folder / "adapter_config.json", config.dump(2) + "\n");
}

}  // namespace heddle::models
