#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/model_source.h>
#include <heddle/models/adapter.h>
#include <heddle/models/adapter_files.h>
#include <heddle/models/generation_config.h>
#include <heddle/models/multimodal.h>
#include <heddle/models/saving.h>

#include <algorithm>
#include <iostream>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

using models::kOwnKey;

yaml::Node without(const yaml::Node& map, const std::vector<std::string>& paths, const std::string& prefix = "") {
  if (map.kind() != yaml::Node::Kind::kMap) return map;
  yaml::Node rest = map.emptied();
  for (const yaml::Node& child : map.children()) {
    const std::string path = prefix + child.key();
    if (std::ranges::find(paths, path) == paths.end()) rest.set(child.key(), without(child, paths, path + "."));
  }
  return rest;
}

// An adapter's targets become `model.lora.targets`, but an error under that key would not name their source.
void require_known_targets(const fs::path& adapter, const nlohmann::json& base) {
  const std::unique_ptr<models::Config> config = models::read_config<models::Config>(base);
  yaml::read({}, [&](yaml::Fields& model) { config->describe(model); });
  config->lora = models::read_adapter_config(adapter).lora;
  const std::string fault = models::fault_of_targets(*config);
  TORCH_CHECK(fault.empty(), "the adapter ", adapter.string(), " adapts a layer that Heddle has no LoRA for: ", fault,
              "; merge the adapter with peft, and name the merged model");
}

}  // namespace

std::optional<fs::path> find_pretrained(const yaml::Node& document) {
  const std::optional<std::string> name = path_at(document, "model.pretrained");
  if (!name) return std::nullopt;
  if (const fs::path folder = *name; fs::is_directory(folder)) {
    // An earlier run's folder stands for its model, unless it is a model itself.
    const bool has_weights =
        fs::exists(folder / "model.safetensors") || fs::exists(folder / "model.safetensors.index.json");
    return (has_weights && fs::exists(folder / "config.json")) || !fs::exists(folder / "model/config.json")
               ? folder
               : folder / "model";
  }
  const std::optional<std::string> prepared = path_at(document, "data.prepared");
  if (!prepared || !fs::exists(fs::path(*prepared) / "model/config.json")) return std::nullopt;
  return fs::path(*prepared) / "model";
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
    json_ = models::read_model_config(folder);
    TORCH_CHECK(!fs::exists(folder / models::kAdapterConfigFile), "model.pretrained: ", folder.string(),
                " holds an adapter beside the model, which transformers would apply; merge it, or move it away");
    take_text_files(folder);
    const std::optional<std::string> weights = path_at(document, "train.initial_weights");
    if (weights && models::is_adapter_folder(*weights)) require_known_targets(*weights, json_);
  } else if (config_file_ && !config_file_->empty()) {
    fs::path file = *config_file_;
    if (fs::is_directory(file)) file /= "config.json";
    config_file_ = file;
    json_ = models::text_config_of(models::read_config_file(file));  // Fresh weights have no towers.
  }
  tokenizer_kind_ = json_.value(kOwnKey, nlohmann::json::object()).value("tokenizer", tokenizer_kind_);
}

void ModelSource::take_text_files(const fs::path& source) {
  text_files_ = read_text_files(source);
  has_read_text_files_ = true;
  if (text_files_.contains(models::kGenerationConfigFile)) {
    generation_config_ = models::read_config_file(source / models::kGenerationConfigFile);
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
  // Reading a section settles the sizes that follow from others, which a pretrained model then fixes.
  if (is_at_hand()) yaml::read({}, [&](yaml::Fields& model) { config_->describe(model); });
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

models::BuildOptions ModelSource::build_options(at::Device device, at::ScalarType frozen_type) const {
  if (!is_pretrained()) return {device, frozen_type};
  double held = 0;
  for (const auto& [name, tensor] : open_safetensors(folder())) held += static_cast<double>(tensor.like.numel());
  // A smaller gap is left to `load_pretrained`, which names the tensors.
  const double needed = config_->footprint().parameters;
  TORCH_CHECK(needed <= 2 * held, (folder() / "config.json").string(), " describes a model of at least ", needed,
              " parameters, but the weights beside it have ", held, "; put the model's own config.json there");
  return {device, frozen_type, /*is_fresh=*/false};
}

std::string ModelSource::tokenizer() const {
  return tokenizer_kind_ != "bytes" && text_files_.contains("tokenizer.json") ? text_files_.at("tokenizer.json") : "";
}

std::string ModelSource::tokenizer_settings() const {
  return has_read_text_files_ && tokenizer_kind_ != "bytes" ? tokenizer_settings_of(text_files_) : "";
}

bool ModelSource::has_tokenizer_settings(const std::string& digest) const {
  return digest == tokenizer_settings() || digest == tokenizer_settings_of(text_files_, /*as_in_0_2=*/true);
}

models::Tokens ModelSource::added_tokens() const { return added_tokens_in(text_files_); }

void ModelSource::adopt_tokenizer(const fs::path& prepared, bool is_models_own) {
  if (!is_pretrained() && is_models_own) {
    if (tokenizer_kind_ == "bytes") tokenizer_kind_ = "pretrained";
    take_text_files(prepared / "model");
  } else if (!is_pretrained()) {
    const fs::path file = prepared / "tokenizer.json";
    tokenizer_kind_ = fs::exists(file) ? "bpe" : "bytes";
    if (fs::exists(file)) text_files_["tokenizer.json"] = read_text(file);
  }
  add_end_tokens(new_end_tokens_in(prepared));
}

void ModelSource::add_end_tokens(const models::Tokens& tokens) {
  const models::Tokens known = models::end_tokens_of(generation_config());
  for (const int64_t token : tokens) {
    if (std::ranges::count(known, token) + std::ranges::count(new_end_tokens_, token) == 0) {
      new_end_tokens_.push_back(token);
    }
  }
}

models::Tokens ModelSource::new_end_tokens_in(const fs::path& prepared) const {
  if (!fs::exists(prepared / "ends.json")) return {};
  const models::Tokens known = models::end_tokens_of(generation_config());
  auto ends = read_json(prepared / "ends.json").get<models::Tokens>();
  std::erase_if(ends, [&](int64_t token) { return std::ranges::count(known, token) > 0; });
  return ends;
}

nlohmann::json ModelSource::generation_config() const {
  return generation_config_ ? *generation_config_ : models::generation_config_in(json_);
}

models::GenerationOptions ModelSource::generation_options(double temperature) const {
  return models::read_generation_config(generation_config(), temperature);
}

void ModelSource::save_adapter(const fs::path& target, const models::Model& model,
                               const std::string& base_checksum) const {
  const bool is_local = name_ && fs::is_directory(*name_);
  const std::optional<std::string> base = is_local ? fs::absolute(folder()).string() : name_;
  const nlohmann::json other =
      models::save_adapter(model, *config_, json_, base, base_checksum, new_end_tokens_, target);
  if (!other.empty()) std::cout << "peft refuses the adapter, since its base model lacks " << other.dump() << '\n';
}

TextFiles ModelSource::text_files_to_save() const {
  TextFiles files = text_files_;
  if (tokenizer_kind_ != "pretrained") files.emplace("tokenizer_config.json", plain_tokenizer_config(family_));
  if (new_end_tokens_.empty()) return files;
  files[models::kGenerationConfigFile] = models::with_end_tokens(generation_config(), new_end_tokens_).dump(2) + "\n";
  return files;
}

void ModelSource::save(const fs::path& target, const models::Model& model, nlohmann::json additions,
                       std::optional<at::ScalarType> type) const {
  additions[kOwnKey] = {{"tokenizer", tokenizer_kind_}};
  if (tokenizer_kind_ != "pretrained") {
    // A tokenizer that a run has made has no special tokens.
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) additions[key] = nullptr;
  }
  const nlohmann::json lacking =
      models::save_model(model, *config_, {json_, text_files_to_save(), additions}, type, target);
  if (lacking.empty()) return;
  std::cout << "Hugging Face's model lacks " << lacking.dump() << ", so only Heddle loads the saved model\n";
}

}  // namespace heddle::finetune
