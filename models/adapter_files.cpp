#include <c10/util/hash.h>
#include <heddle/core/files.h>
#include <heddle/models/adapter.h>
#include <heddle/models/adapter_files.h>
#include <heddle/models/config_file.h>
#include <heddle/models/differences.h>
#include <heddle/models/settings.h>
#include <heddle/training/checkpoint.h>
#include <torch/torch.h>

#include <regex>
#include <set>

namespace heddle::models {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kRowsSuffix = ".token_adapter.trainable_tokens_delta";
constexpr const char* kBaseChecksum = "base_checksum";

// Returns an adapter's tensors, under the names that they have in the base model.
LazyTensors open_adapter(const std::filesystem::path& folder) {
  LazyTensors tensors;
  for (const auto& [name, tensor] : open_safetensors(folder / kAdapterWeightsFile)) {
    tensors[name.starts_with(kPeftPrefix) ? name.substr(kPeftPrefix.size()) : name] = tensor;
  }
  return tensors;
}

// Each of peft's many variants has a key that is null, false or empty while the variant is off.
void refuse_variants(const nlohmann::json& config, const std::filesystem::path& file) {
  // The known keys are read, or matter only in training, or show in the tensors' names.
  static const std::set<std::string> kKnown{"auto_mapping",
                                            "base_model_name_or_path",
                                            "eva_config",
                                            "exclude_modules",
                                            "fan_in_fan_out",
                                            "inference_mode",
                                            "layers_pattern",
                                            "layers_to_transform",
                                            "lora_alpha",
                                            "lora_dropout",
                                            "megatron_core",
                                            "modules_to_save",
                                            "peft_version",
                                            "qalora_group_size",
                                            "r",
                                            "target_modules",
                                            "task_type",
                                            "trainable_token_indices",
                                            "use_rslora",
                                            kOwnKey};
  // Other ways to initialize, such as PiSSA, also change the base model's weights.
  static const nlohmann::json kAllowed = nlohmann::json::parse(R"({"peft_type": ["LORA", "HEDDLE_LORA"],
    "bias": ["none"], "init_lora_weights": [true, "gaussian", "eva", "orthogonal"]})");
  for (const auto& entry : config.items()) {
    const nlohmann::json& value = entry.value();
    const nlohmann::json allowed = kAllowed.value(entry.key(), nlohmann::json::array());
    TORCH_CHECK(
        kKnown.contains(entry.key()) || value.empty() || value == false || std::ranges::count(allowed, value) > 0,
        file.string(), " has ", entry.key(), " = ", value.dump(), ", which is not implemented");
  }
}

// A target is the part of a projection's name after its layer's number, such as "self_attn.q_proj".
std::vector<std::string> targets_in(const LazyTensors& tensors) {
  const std::regex matrix(R"((.*\.\d+\.)?(.*)\.lora_A\.weight)");
  std::set<std::string> targets;
  for (const auto& [name, tensor] : tensors) {
    if (std::smatch match; std::regex_match(name, match, matrix)) targets.insert(match[2]);
  }
  return {targets.begin(), targets.end()};
}

// `indices` is null, a list, or a list for each table.
Tokens tokens_listed(const nlohmann::json& indices, const std::filesystem::path& file) {
  if (indices.empty()) return {};
  if (!indices.is_object()) return indices.get<Tokens>();
  for (const nlohmann::json& list : indices) {
    TORCH_CHECK(list == indices.front(), file.string(),
                " has other trainable_token_indices for each table, which is not implemented");
  }
  return indices.front().get<Tokens>();
}

// Replaces the rows of each table by a tensor for each token, under the name of the model's parameter.
void split_token_rows(const Model& model, const Tokens& tokens, LazyTensors& tensors) {
  for (const auto& [table, rows] : model.trainable_tokens) {
    const auto saved = tensors.extract(c10::str(module_of(table), kRowsSuffix));
    if (saved.empty()) continue;
    const torch::Tensor values = saved.mapped().read();
    TORCH_CHECK(values.dim() == 2 && values.size(0) == std::ssize(tokens), "the adapter's ", saved.key(), " is ",
                values.sizes(), " for ", tokens.size(), " tokens");
    const char* const owner = model.named_children()[LanguageModel::kTrainableTokens] == rows
                                  ? LanguageModel::kTrainableTokens
                                  : LanguageModel::kTrainableHead;
    for (int64_t i = 0; i < values.size(0); ++i) tensors[c10::str(owner, ".", tokens[i])] = values[i];
  }
}

// Returns a name as the model has it that `transformers` makes, where the text model may be one of several parts.
std::string in_whole_model(const Model& model, const std::string& name) {
  constexpr std::string_view kOwnPrefix = "model.";
  return name.starts_with(kOwnPrefix) ? model.text_prefix + name.substr(kOwnPrefix.size()) : name;
}

std::string peft_name(const Model& model, const std::string& name) {
  return c10::str(kPeftPrefix, in_whole_model(model, name));
}

// Returns views of the parameters that an adapter holds, under Hugging Face's names.
TensorMap trained_weights(const Model& model) {
  TensorMap trained;
  for (const auto& parameter : model.named_parameters()) {
    if (parameter->requires_grad() || is_adapter_weight(parameter.key())) trained[parameter.key()] = *parameter;
  }
  return export_weights(trained, model.weight_rules);
}

// Returns the embedding's name, if the embedding trains and is also the output layer. peft trains a copy of each module
// that it saves whole, so an adapter holds such a table twice.
std::optional<std::string> trained_tied_table(const Model& model) {
  const auto parameters = model.named_parameters();
  const auto* const language = dynamic_cast<const LanguageModel*>(&model);
  if (language == nullptr || parameters.contains("head") || !parameters["tokens.weight"].requires_grad()) return {};
  return language->name_of_embedding();
}

// peft ties the trainable rows wherever the config ties the tables, even if the checkpoint has untied those.
bool is_untied_by_checkpoint(const Model& model, const Config& config) {
  const auto* const language = dynamic_cast<const LanguageModelConfig*>(&config);
  return language != nullptr && language->ties_embeddings && model.trainable_tokens.size() > 1;
}

AdapterNotes read_adapter_notes(const std::filesystem::path& file) try {
  if (!std::filesystem::exists(file)) return {};
  const nlohmann::json json = read_config_file(file);
  AdapterNotes notes{.end_tokens = json.value("end_tokens", Tokens()),
                     .positions = read_optional_size(json.value("model", nlohmann::json::object()), "positions")};
  if (json.contains(kBaseChecksum)) notes.base_checksum = json.at(kBaseChecksum).get<std::string>();
  return notes;
} catch (const nlohmann::json::exception& error) {
  C10_THROW_ERROR(Error, c10::str(file.string(), " is not as Heddle wrote it: ", error.what()));
}

}  // namespace

std::string checksum_of_weights(const std::optional<std::filesystem::path>& folder) {
  if (!folder) return "";
  std::string checksums;
  for (const auto& [name, tensor] : open_safetensors(*folder)) {
    checksums += c10::str(name, "=", checksum_of(tensor.read()), ";");
  }
  return c10::sha1(checksums).str();
}

bool is_adapter_folder(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / kAdapterConfigFile) && !std::filesystem::exists(folder / kConfigFile);
}

AdapterConfig read_adapter_config(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / kAdapterConfigFile;
  const nlohmann::json json = read_config_file(file);
  refuse_variants(json, file);
  AdapterConfig config{.lora = LoraOptions(read_size(json, "r", 8))};
  if (const nlohmann::json base = json.value("base_model_name_or_path", nlohmann::json()); base.is_string()) {
    config.base = base.get<std::string>();
  }
  // Rank-stabilized LoRA divides alpha by the rank's square root.
  const bool is_stabilized = read_flag(json, "use_rslora", false);
  config.lora.alpha(read_real(json, "lora_alpha", 8) *
                    (is_stabilized ? std::sqrt(static_cast<double>(config.lora.rank())) : 1));
  config.lora.dropout(read_real(json, "lora_dropout", 0)).targets(targets_in(open_adapter(folder)));
  config.tokens = tokens_listed(json.value("trainable_token_indices", nlohmann::json()), file);
  config.settings = json.value(kOwnKey, nlohmann::json::object()).value("model", nlohmann::json::object());
  config.settings.erase("tie_embeddings");  // `load_pretrained` unties them again, from the base model's tensors.
  config.notes = read_adapter_notes(folder / kAdapterNotesFile);
  return config;
}

void unfreeze_saved_modules(Model& model, const std::filesystem::path& folder) {
  const LazyTensors saved = CheckpointForm::text_model_of(open_adapter(folder));
  const auto is_saved = [&](const auto& part) { return saved.contains(part.first); };
  for (const auto& [name, parameter] : model.named_parameters().pairs()) {
    if (parameter.requires_grad() || !parameter.is_floating_point()) continue;
    if (std::ranges::none_of(export_weights(TensorMap{{name, parameter}}, model.weight_rules), is_saved)) continue;
    parameter.set_data(parameter.to(torch::kFloat));
    parameter.requires_grad_(true);
  }
}

void require_lora_of_adapter(const std::optional<LoraOptions>& lora, const std::filesystem::path& folder) {
  const LoraOptions saved = read_adapter_config(folder).lora;
  TORCH_CHECK(lora && lora->rank() == saved.rank() && lora->alpha_or_default() == saved.alpha_or_default(),
              "the adapter ", folder.string(), " needs LoRA with rank ", saved.rank(), " and alpha ",
              saved.alpha_or_default(), "; leave other values out of the config");
}

void load_adapter(Model& model, const std::optional<std::filesystem::path>& base, const std::filesystem::path& folder) {
  const AdapterConfig config = read_adapter_config(folder);
  TORCH_CHECK(!config.notes.base_checksum || config.notes.base_checksum == checksum_of_weights(base), "the adapter ",
              folder.string(), " was trained over other weights than its base model has now; put those back or, to ",
              "use it over these, remove the key ", kBaseChecksum, " from ", (folder / kAdapterNotesFile).string());
  require_lora_of_adapter(model.lora, folder);
  auto* const language = dynamic_cast<LanguageModel*>(&model);
  if (language != nullptr && !config.tokens.empty() && model.trainable_tokens.empty()) {
    language->train_tokens(config.tokens);
  }
  const LazyTensors whole = open_adapter(folder);
  LazyTensors saved = CheckpointForm::text_model_of(whole);
  TORCH_CHECK(saved.size() == whole.size(), "the adapter ", folder.string(),
              " also adapts a tower, but Heddle has only the text model");
  split_token_rows(model, config.tokens, saved);

  const TensorMap own = trained_weights(model);
  const std::string misfit = "the adapter " + folder.string() + " does not fit the model: ";
  if (const auto table = trained_tied_table(model); table && saved.contains(*table)) {
    const auto head = saved.extract(LanguageModel::kHeadName);
    TORCH_CHECK(!head.empty() && head.mapped().read().equal(saved.at(*table).read()), misfit, "it unties ", *table,
                " from the output layer");
  }
  for (const auto& [name, tensor] : own) {
    TORCH_CHECK(saved.contains(name) || name.find(".lora_") == std::string::npos, misfit, "it lacks ", name);
  }
  for (const auto& [name, tensor] : saved) {
    TORCH_CHECK(own.contains(name), misfit, "it has ", name, ", which does not train under this model's LoRA");
    TORCH_CHECK(tensor.like.sizes() == own.at(name).sizes(), misfit, "its ", name, " is ", tensor.like.sizes(), " for ",
                own.at(name).sizes());
  }
  for (const auto& [name, tensor] : saved) own.at(name).copy_(tensor.read());
}

nlohmann::json save_adapter(const Model& model, Config& config, const nlohmann::json& source,
                            const std::optional<std::string>& base, const std::string& base_checksum,
                            const Tokens& end_tokens, const std::filesystem::path& folder) {
  if (!model.lora) C10_THROW_ERROR(ValueError, "save_adapter: the model has no LoRA");
  nlohmann::json settings = base ? settings_that_differ(config, source) : nlohmann::json();
  if (is_untied_by_checkpoint(model, config)) settings["tie_embeddings"] = false;

  TensorMap tensors;
  std::set<std::string> adapted;
  std::set<std::string> whole;  // the modules that train without an adapter, as a classifier's head does
  TensorMap trained = trained_weights(model);
  if (const auto table = trained_tied_table(model)) trained[LanguageModel::kHeadName] = trained.at(*table);
  for (const auto& [name, tensor] : trained) {
    if (is_token_row(name)) continue;
    tensors[peft_name(model, name)] = tensor;
    if (name.ends_with(kLoraA)) adapted.insert(in_whole_model(model, name.substr(0, name.size() - kLoraA.size())));
    if (is_adapter_weight(name)) continue;
    // peft always takes the whole of `classifier`, which has two layers in RoBERTa.
    whole.insert(name.starts_with("classifier.") ? "classifier" : in_whole_model(model, module_of(name)));
  }
  const auto* const language = dynamic_cast<const LanguageModel*>(&model);
  nlohmann::json json{{"peft_type", settings.empty() ? "LORA" : "HEDDLE_LORA"},
                      {"task_type", language != nullptr ? "CAUSAL_LM" : "SEQ_CLS"},
                      {"base_model_name_or_path", base ? nlohmann::json(*base) : nlohmann::json()},
                      {"r", model.lora->rank()},
                      {"lora_alpha", model.lora->alpha_or_default()},
                      {"lora_dropout", model.lora->dropout()},
                      {"target_modules", adapted},
                      {"modules_to_save", whole.empty() ? nlohmann::json() : nlohmann::json(whole)},
                      {"fan_in_fan_out", stores_inputs_first(model)},
                      {"bias", "none"},
                      {"inference_mode", true}};
  if (!settings.empty()) json[kOwnKey]["model"] = settings;
  for (const auto& [name, rows] : model.trainable_tokens) {
    json["trainable_token_indices"][in_whole_model(model, module_of(name))] = rows->tokens;
    tensors[peft_name(model, c10::str(module_of(name), kRowsSuffix))] = torch::stack(rows->parameters()).detach();
  }
  nlohmann::json notes{{kBaseChecksum, base_checksum}, {"end_tokens", end_tokens}};
  if (language != nullptr) notes["model"]["positions"] = language->positions;
  save_safetensors(tensors, folder / kAdapterWeightsFile);
  write_file(folder / kAdapterNotesFile, notes.dump(2) + "\n");
  write_file(folder / kAdapterConfigFile, json.dump(2) + "\n");
  return settings;
}

}  // namespace heddle::models
