#include <heddle/models/adapter.h>

#include <algorithm>
#include <set>

namespace heddle::models {
namespace {

WeightRules adapter_rules(const Config& config) {
  WeightRules rules = config.weight_rules();
  std::erase_if(rules, [](const WeightRule& rule) { return rule.ours.find(".lora.") == std::string::npos; });
  return rules;
}

bool is_targeted(const WeightRule& rule, const std::string& target) { return rule.theirs[0].ends_with('.' + target); }

std::string last_part(const std::string& name) { return name.substr(name.rfind('.') + 1); }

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
  return name.ends_with(kLoraA) || name.ends_with(kLoraB) || is_token_row(name);
}

bool stores_inputs_first(const Model& model) {
  return std::ranges::count(model.weight_rules, Orientation::kInOut, &WeightRule::orientation) > 0;
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

bool is_token_row(const std::string& name) {
  return module_of(name) == LanguageModel::kTrainableTokens || module_of(name) == LanguageModel::kTrainableHead;
}

}  // namespace heddle::models
