#include <c10/util/hash.h>
#include <heddle/core/files.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/model_source.h>
#include <heddle/models/adapter.h>

#include <algorithm>
#include <iostream>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOwnKey = "heddle";

yaml::Node without(const yaml::Node& map, const std::vector<std::string>& paths, const std::string& prefix = "") {
  if (map.kind() != yaml::Node::Kind::kMap) return map;
  yaml::Node rest = map.emptied();
  for (const yaml::Node& child : map.children()) {
    const std::string path = prefix + child.key();
    if (std::ranges::find(paths, path) == paths.end()) rest.set(child.key(), without(child, paths, path + "."));
  }
  return rest;
}

// Release 0.1 wrote no `heddle` key, so this makes one from the config of the run that the model lies in. A model that
// has left its run still shows its tokenizer: that release gave a model from scratch no special tokens.
nlohmann::json own_key_of_released(const fs::path& folder, const nlohmann::json& config) {
  nlohmann::json own = nlohmann::json::object();
  if (!config.contains("transformers_version") && config.value("eos_token_id", nlohmann::json(0)).is_null()) {
    own["tokenizer"] = fs::exists(folder / "tokenizer.json") ? "bpe" : "bytes";
  }
  const fs::path model = fs::canonical(folder);
  const fs::path run = model.parent_path();
  if (model.filename() != "model" || !fs::exists(run / "config.yaml") || !fs::exists(run / "held_out.jsonl"))
    return own;
  const yaml::Node document = yaml::load(run / "config.yaml");
  if (text_at(document, "data.tokenizer") == "bytes") own["tokenizer"] = "bytes";
  if (const yaml::Node* section = document.find("model")) {
    own["model"] = as_json(without(
        *section, {"pretrained", "config", "family", "lora", "dropout", "attention.dropout", "attention.backend"}));
  }
  return own;
}

}  // namespace

std::optional<fs::path> find_pretrained(const yaml::Node& document) {
  const std::optional<std::string> name = path_at(document, "model.pretrained");
  if (!name) return std::nullopt;
  if (const fs::path folder = *name; fs::is_directory(folder)) {
    // An earlier run's folder stands for its model.
    return fs::exists(folder / "config.json") || !fs::exists(folder / "model") ? folder : folder / "model";
  }
  const std::optional<std::string> prepared = path_at(document, "data.prepared");
  if (!prepared || !fs::exists(fs::path(*prepared) / "model/config.json")) return std::nullopt;
  return fs::path(*prepared) / "model";
}

std::string tokenizer_settings_in(const fs::path& folder) {
  std::string all;
  for (const char* name :
       {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"}) {
    if (fs::exists(folder / name)) all += name + read_text(folder / name);
  }
  return c10::sha1(all).str();
}

std::vector<std::string> classes_in(const nlohmann::json& config) {
  const nlohmann::json labels = config.value("id2label", nlohmann::json());
  std::vector<std::string> classes;
  while (labels.contains(std::to_string(classes.size()))) {
    const nlohmann::json& label = labels[std::to_string(classes.size())];
    classes.push_back(label.is_string() ? label.get<std::string>() : label.dump());
  }
  return classes;
}

ModelSource::ModelSource(const yaml::Node& document)
    : name_(path_at(document, "model.pretrained")),
      config_file_(path_at(document, "model.config")),
      folder_(find_pretrained(document)) {
  if (const yaml::Node* section = document.find("model")) section_ = *section;
  if (name_ && config_file_) {
    find_key(section_, "config")->fail("it gives a model fresh weights, so it excludes model.pretrained");
  }
  if (folder_) {
    const fs::path folder = *folder_;
    json_ = models::read_config_file(folder / "config.json");
    read_own_key(json_.contains(kOwnKey) ? json_[kOwnKey] : own_key_of_released(folder, json_), folder / "config.json");
    if (tokenizer_kind_ != "bytes") read_tokenizer_files(folder);
  } else if (config_file_ && !config_file_->empty()) {
    fs::path file = *config_file_;
    if (fs::is_directory(file)) file /= "config.json";
    config_file_ = file;
    json_ = models::read_config_file(file);
    read_own_key(json_.value(kOwnKey, nlohmann::json::object()), file);
  }
}

void ModelSource::read_own_key(const nlohmann::json& own, const fs::path& file) {
  saved_settings_ = yaml::parse(own.value("model", nlohmann::json()).dump(), file.string());
  tokenizer_kind_ = own.value("tokenizer", tokenizer_kind_);
}

void ModelSource::read_tokenizer_files(const fs::path& source) {
  tokenizer_settings_ = tokenizer_settings_in(source);
  for (const std::string name : kModelFiles) {
    const bool is_tokenizers = name != "config.json" && name != "model.safetensors";
    if (is_tokenizers && fs::exists(source / name)) tokenizer_files_[name] = read_text(source / name);
  }
}

bool ModelSource::has_own_tokenizer() const {
  return is_pretrained() || (config_file_ && fs::exists(fs::path(*config_file_).parent_path() / "tokenizer.json"));
}

void ModelSource::adopt(Reader read) {
  if (json_.empty() && text_at(section_, "family")) {
    config_ = read({{"model_type", yaml::read_choice(section_, "family", families_)}});
  } else if (is_pretrained() && !is_at_hand()) {
    guess_family(read);
  } else {
    config_ = read(json_);
  }
  family_ = config_->to_json().at("model_type");
  if (saved_settings_.children().empty()) return;
  yaml::read(saved_settings_, [&](yaml::Fields& model) { config_->describe(model); });
}

// Until a model's config.json is fetched, its family is taken to be the first that has the run's keys.
void ModelSource::guess_family(Reader read) {
  const auto has_the_keys = [&](const std::string& family) {
    config_ = read({{"model_type", family}});
    try {
      yaml::read(section_, [&](yaml::Fields& model) { describe_section(model); });
      return true;
    } catch (const yaml::Error&) {
      return false;
    }
  };
  const auto found = std::ranges::find_if(families_, has_the_keys);
  config_ = read({{"model_type", found != families_.end() ? *found : families_.front()}});
}

void ModelSource::describe_section(yaml::Fields& model) {
  describe_path(model, "pretrained", name_);
  if (families_.size() > 1) {
    const std::optional<std::string> found = config_file_;
    describe_path(model, "config", config_file_);
    config_file_ = found;
    std::string family = family_;
    model.choice("family", family, families_);
    model.check(family == family_, "family", "the model's config.json has " + family_ + "; leave this key out");
  }
  config_->describe(model);
  models::describe_lora(model, *config_);
}

void ModelSource::describe(yaml::Fields& root) {
  std::vector<std::string> fixed = config_->fixed_keys();
  if (families_.size() > 1) fixed.emplace_back("family");
  const yaml::Description all = [&](yaml::Fields& model) { describe_section(model); };
  const yaml::Node before = yaml::write(all);
  yaml::Node section = is_pretrained() && !is_at_hand() ? without(before, fixed) : before;
  root.optional("model", section);
  if (!root.is_reading()) return;
  yaml::read(section, all);
  if (!is_at_hand()) return;
  const yaml::Node after = yaml::write(all);
  for (const std::string& path : fixed) {
    const std::string own = find_key(before, path)->dump();
    if (find_key(after, path)->dump() != own) {
      find_key(section, path)
          ->fail("the pretrained model has " + own.substr(0, own.size() - 1) + "; leave this key out");
    }
  }
}

const fs::path& ModelSource::folder() const {
  if (!folder_) {
    throw std::runtime_error("model.pretrained: '" + name_.value_or("") +
                             "' is not a folder, and data.prepared has no link to its files; leave data.prepared out");
  }
  return *folder_;
}

std::string ModelSource::tokenizer() const {
  return tokenizer_files_.contains("tokenizer.json") ? tokenizer_files_.at("tokenizer.json") : "";
}

void ModelSource::adopt_tokenizer(const fs::path& prepared, bool is_models_own) {
  if (is_pretrained()) return;
  if (is_models_own) return read_tokenizer_files(prepared / "model");
  const fs::path file = prepared / "tokenizer.json";
  tokenizer_kind_ = fs::exists(file) ? "bpe" : "bytes";
  if (fs::exists(file)) tokenizer_files_["tokenizer.json"] = read_text(file);
}

void ModelSource::save_adapter(const fs::path& target, const models::Model& model) const {
  const bool is_local = name_ && fs::is_directory(*name_);
  models::save_adapter(model, target, is_local ? std::optional(fs::absolute(folder()).string()) : name_);
}

void ModelSource::save(const fs::path& target, const models::Model& model, const nlohmann::json& additions) const {
  stream_safetensors(models::merged_weights(model), target / "model.safetensors");
  for (const auto& [name, text] : tokenizer_files_) write_file(target / name, text);

  nlohmann::json all = json_;
  for (const char* outdated : {"torch_dtype", "num_labels", "_num_labels", "original_max_position_embeddings"})
    all.erase(outdated);
  all.update(config_->to_json());
  all.update(additions);
  all["dtype"] = "float32";
  const nlohmann::json beyond = as_json(models::settings_beyond_json(*config_));
  all[kOwnKey] = {{"model", beyond}, {"tokenizer", tokenizer_kind_}};
  write_file(target / "config.json", all.dump(2) + "\n");
  if (all.contains("architectures") && !beyond.empty()) {
    std::cout << "Hugging Face's model lacks some of these attention options, which only model.pretrained keeps: "
              << beyond.dump() << '\n';
  }
}

}  // namespace heddle::finetune
