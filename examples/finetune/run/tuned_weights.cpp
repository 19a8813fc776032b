#include <heddle/core/files.h>
#include <heddle/examples/finetune/run/resuming.h>
#include <heddle/examples/finetune/run/saved_run.h>
#include <heddle/examples/finetune/run/tuned_weights.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/new_tokens.h>
#include <heddle/models/adapter.h>
#include <heddle/models/adapter_files.h>
#include <heddle/models/head.h>
#include <heddle/training/checkpoint.h>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

// An adapter over fresh weights names no base model. Its step's checkpoint has the same weights, and the config and the
// seed from which that model is built again.
fs::path adapter_or_its_checkpoint(const fs::path& folder) {
  if (models::read_adapter_config(folder).base || !fs::exists(folder / saved::kModelScores)) return folder;
  const fs::path run = fs::canonical(folder).parent_path();
  const NumberedPaths checkpoints = checkpoints_of(run);
  const auto found = checkpoints.find(read_json(folder / saved::kModelScores).at("step").get<int64_t>());
  const bool is_the_runs = fs::canonical(folder) == run / saved::kAdapter;
  return is_the_runs && found != checkpoints.end() ? found->second : folder;
}

std::optional<fs::path> tuned_weights_at(const fs::path& name) {
  if (models::is_adapter_folder(name)) return adapter_or_its_checkpoint(name);
  if (name.extension() == ".safetensors" && !fs::is_directory(name)) return name;
  if (fs::exists(name / "config.json") || result_of(name) != name / saved::kAdapter) return std::nullopt;
  require_latest_model(name);
  return adapter_or_its_checkpoint(name / saved::kAdapter);
}

yaml::Node config_in_checkpoint(const fs::path& file) {
  Metadata header = load_safetensors_metadata(file);
  TORCH_CHECK(header.contains("notes/config"), file.string(),
              " is no checkpoint of heddle-finetune; for a model, name its folder");
  yaml::Node config = yaml::parse(header["notes/config"], file.string());
  if (header.contains("notes/pretrained")) {
    set_key(config, "model.pretrained", yaml::Node::of(header["notes/pretrained"]));
  }
  // If the file has been moved together with the run, its relative path may still lead to it.
  if (header.contains("notes/model_config") && fs::exists(header["notes/model_config"])) {
    set_key(config, "model.config", yaml::Node::of(header["notes/model_config"]));
  }
  return config;
}

yaml::Node config_in_adapter(const fs::path& folder) {
  models::AdapterConfig adapter = models::read_adapter_config(folder);
  if (adapter.notes.positions) adapter.settings["positions"] = *adapter.notes.positions;
  yaml::Node model = yaml::parse(adapter.settings.dump(), folder.string());
  model.set("pretrained", adapter.base ? yaml::Node::of(*adapter.base) : yaml::Node());
  model.set("lora", yaml::write([&](yaml::Fields& fields) { describe(fields, adapter.lora); }));
  yaml::Node config;
  config.set("model", model);
  return config;
}

// A backend suits the machine that a run was on, and changes no result.
void fill_in(yaml::Node& map, const yaml::Node& defaults) {
  constexpr auto kMap = yaml::Node::Kind::kMap;
  for (const yaml::Node& entry : defaults.children()) {
    const yaml::Node* const given = map.find(entry.key());
    if (entry.key() == "backend") continue;
    const bool is_needed = entry.key() == "lora" || entry.key() == "attention";
    const bool is_absent = given == nullptr || (is_needed && given->kind() == yaml::Node::Kind::kNull);
    if (entry.kind() == kMap && (is_absent || given->kind() == kMap)) {
      yaml::Node inner = is_absent ? entry.emptied() : *given;
      fill_in(inner, entry);
      map.set(entry.key(), inner);
    } else if (is_absent) {
      map.set(entry.key(), entry);
    }
  }
}

// A tensor's shape does not show every setting that its values depend on, such as the number of heads.
void require_settings_of_checkpoint(models::Config& config, const fs::path& file) {
  const yaml::Node saved_config = config_in_checkpoint(file);
  std::optional<LoraOptions> lora;
  if (const yaml::Node* section = find_key(saved_config, "model.lora");
      section != nullptr && section->kind() == yaml::Node::Kind::kMap) {
    yaml::read(*section, [&](yaml::Fields& fields) { describe(fields, lora.emplace()); });
  }
  TORCH_CHECK(lora || !config.lora, "model.lora needs a whole model to adapt, but ", file.string(),
              " is a checkpoint; first save it as a model, by a run with train.steps=0 and model.lora=null");
  const auto scale_of = [](const std::optional<LoraOptions>& options) {
    return options ? std::pair(options->rank(), options->alpha_or_default()) : std::pair<int64_t, double>();
  };
  TORCH_CHECK(scale_of(lora) == scale_of(config.lora), "model.lora: ", file.string(), " was trained with rank ",
              scale_of(lora).first, " and alpha ", scale_of(lora).second, "; leave other values out of the config");
  require_same_format(config, saved_config);
  const yaml::Node settings = models::settings_of(config);
  for (const std::string& key : config.fixed_keys()) {
    const yaml::Node* const before = find_key(saved_config, "model." + key);
    TORCH_CHECK(before == nullptr || before->dump() == find_key(settings, key)->dump(), "model.", key, ": ",
                file.string(), " was trained with ", as_json(*before).dump(), "; leave this key out");
  }
}

}  // namespace

void expand_tuned_weights(yaml::Node& document) {
  const std::optional<std::string> name = path_at(document, "model.pretrained");
  const std::optional<fs::path> named = name ? tuned_weights_at(*name) : std::nullopt;
  if (named) set_key(document, "train.initial_weights", yaml::Node::of(named->string()));
  const std::optional<std::string> weights = path_at(document, "train.initial_weights");
  if (!weights || (!named && !fs::exists(*weights))) return;  // A run that resumes no longer needs them.

  const bool is_adapter = fs::is_directory(*weights);
  const yaml::Node tuned = is_adapter ? config_in_adapter(*weights) : config_in_checkpoint(*weights);
  if (named) {
    TORCH_CHECK(!is_adapter || text_at(tuned, "model.pretrained"), "the adapter ", *weights,
                " names no base model; give that as model.pretrained, and the adapter as train.initial_weights");
    set_key(document, "model.pretrained", *find_key(tuned, "model.pretrained"));
  }
  yaml::Node defaults;
  for (const char* key : {"task", "model", "data.tokenizer"}) {
    if (const yaml::Node* value = find_key(tuned, key)) set_key(defaults, key, *value);
  }
  // Under LoRA, a checkpoint leaves out the frozen weights, and fresh ones come from the seed.
  const yaml::Node* const lora = find_key(tuned, "model.lora");
  const yaml::Node* const seed = find_key(tuned, "train.seed");
  if (seed != nullptr && lora != nullptr && lora->kind() == yaml::Node::Kind::kMap &&
      !text_at(tuned, "model.pretrained")) {
    set_key(defaults, "train.seed", *seed);
  }
  fill_in(document, defaults);
}

DataNotes data_notes_of_tuned(const fs::path& weights) {
  const fs::path run = fs::weakly_canonical(fs::absolute(weights) / (fs::is_directory(weights) ? ".." : "../.."));
  if (!fs::is_directory(weights)) {
    const DataNotes notes = data_notes_of(weights);
    return {.tokenizer = notes.tokenizer, .classes = notes.classes, .end_tokens = notes.end_tokens, .earlier_run = run};
  }
  DataNotes notes{.end_tokens = models::read_adapter_config(weights).notes.end_tokens, .earlier_run = run};
  if (fs::exists(weights / saved::kClasses)) {
    notes.classes = read_json(weights / saved::kClasses).get<std::vector<std::string>>();
  } else if (const fs::path model = run / saved::kModel / "config.json"; holds_a_run(run) && fs::exists(model)) {
    notes.classes = models::labels_in(read_json(model));  // Release 0.2 named them only there.
  }
  return notes;
}

void require_tokenizer_of(const fs::path& weights, const std::string& tokenizer) {
  const std::optional<std::string> noted = data_notes_of_tuned(weights).tokenizer;
  TORCH_CHECK(!noted || is_same_tokenizer(*noted, tokenizer), weights.string(),
              " was trained with another tokenizer; leave data.tokenizer and data.prepared out, and give it the base "
              "model that it began from");
}

bool has_tokenizer_files(const fs::path& weights) {
  return fs::is_directory(weights) && !read_text_files(weights).empty();
}

void write_classes(const fs::path& adapter, const DataNotes& data) {
  if (data.classes) write_file(adapter / saved::kClasses, nlohmann::json(*data.classes).dump() + "\n");
}

void require_settings_of_tuned(models::Config& config, const fs::path& weights) {
  if (!fs::is_directory(weights)) return require_settings_of_checkpoint(config, weights);
  TORCH_CHECK(dynamic_cast<models::ClassifierConfig*>(&config) == nullptr || data_notes_of_tuned(weights).classes,
              "the adapter ", weights.string(), " does not name its classes; list them, in order, in a file ",
              saved::kClasses, " there");
  models::require_lora_of_adapter(config.lora, weights);
}

void load_tuned_weights(models::Model& model, const ModelSource& source, const fs::path& weights) {
  require_settings_of_tuned(source.config(), weights);
  if (fs::is_directory(weights)) return models::load_adapter(model, source.pretrained_folder(), weights);
  if (const models::Tokens tokens = tokens_trained_in(weights); !tokens.empty() && model.trainable_tokens.empty()) {
    dynamic_cast<models::LanguageModel&>(model).train_tokens(tokens);
  }
  require_same_towers(model, weights);
  // The rows of tokens that only this run's data holds start from the base model's.
  const LoadReport report = load_checkpoint_weights(weights, model, Strictness::kReport);
  for (const std::string& name : report.missing) {
    TORCH_CHECK(models::is_adapter_weight(name) && name.find(".lora.") == std::string::npos, weights.string(),
                " lacks the model's ", name, "; leave the model keys that differ from its run's out");
  }
  TORCH_CHECK(report.unexpected.empty(), weights.string(), " has ", report.unexpected.front(),
              ", which the model lacks; leave the model keys that differ from its run's out");
}

}  // namespace heddle::finetune
