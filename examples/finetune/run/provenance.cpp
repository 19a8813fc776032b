#include <c10/util/hash.h>
#include <heddle/examples/finetune/run/config.h>
#include <heddle/examples/finetune/run/provenance.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <sys/stat.h>

#include <set>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;
using Verdict = Freshness::Verdict;

// Raise this when preparation changes what it makes of the same source. Releases 0.1 and 0.2 recorded none.
constexpr int kPreparationVersion = 1;

// Returns the keys that decide what is prepared, with their values. Each of `data` does unless it is named here, so a
// new key cannot be forgotten.
nlohmann::json recipe_of(const yaml::Node& config) {
  std::set<std::string> unused{"prepared", "held_out", "crop_size"};
  const std::string task = text_at(config, "task").value_or("language_modelling");
  const std::optional<std::string> pretrained = path_at(config, "model.pretrained");
  if (task == "language_modelling") unused.insert("sequence_length");
  if (text_at(config, "data.path")) unused.insert("builtin");
  if (pretrained) unused.insert("tokenizer");

  nlohmann::json recipe{{"task", task}};
  if (task != "autoencoder") recipe["model.pretrained"] = pretrained ? nlohmann::json(*pretrained) : nlohmann::json();
  if (const std::optional<std::string> file = path_at(config, "model.config");
      file && (task == "classification" || text_at(config, "data.tokenizer") == "pretrained")) {
    recipe["model.config"] = *file;
  }
  if (const yaml::Node* size = find_key(config, "model.vocab_size");
      size != nullptr && !pretrained && text_at(config, "data.tokenizer") == "bpe") {
    recipe["model.vocab_size"] = as_json(*size);
  }
  if (const yaml::Node* data = config.find("data")) {
    for (const yaml::Node& entry : data->children()) {
      if (!unused.contains(entry.key())) recipe["data." + entry.key()] = as_json(entry);
    }
  }
  return recipe;
}

nlohmann::json resolved_recipe_of(yaml::Node document) {
  document.apply_override("data.prepared=null");
  return recipe_of(RunConfig(document).resolved());
}

nlohmann::json stamp_of(const std::optional<std::string>& file) {
  struct stat status{};
  if (!file || stat(file->c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return nullptr;
  return {{"path", fs::canonical(*file).string()},
          {"version", {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec}}};
}

Freshness freshness_of_file(const std::optional<std::string>& source, const nlohmann::json& recorded) {
  if (!source || !fs::exists(*source)) return {};
  const nlohmann::json stamp = stamp_of(source);
  if (stamp.is_null()) return {Verdict::kUnverified, ""};
  if (recorded.is_object() && stamp["version"] == recorded["version"]) return {};
  return {Verdict::kOutdated, "was made before " + *source + " last changed"};
}

// The pretrained model may have another name than when the data was prepared. What counts is its tokenizer.
bool has_other_tokenizer(const yaml::Node& document, const fs::path& prepared, bool has_record) {
  const ModelSource model(document);
  for (const fs::path& file : {prepared / "tokenizer.json", prepared / "model/tokenizer.json"}) {
    if (fs::exists(file)) return read_text(file) != model.tokenizer();
    if (has_record) return !model.tokenizer().empty();
  }
  return false;
}

// A model on the hub does not change under its name, and is left out.
nlohmann::json local_tokenizer_of(const yaml::Node& document) {
  const std::optional<fs::path> folder = ModelSource(document).origin();
  const std::optional<std::string> pretrained = path_at(document, "model.pretrained");
  if (!folder || (pretrained && !fs::is_directory(*pretrained)) || !fs::exists(*folder / "tokenizer.json")) return {};
  return {tokenizer_settings_in(*folder), c10::sha1(read_text(*folder / "tokenizer.json")).str()};
}

// Returns a key that the config sets otherwise than the record does.
std::optional<std::string> other_key(const yaml::Node& document, const nlohmann::json& record, bool has_local_model) {
  const nlohmann::json& before = record.at("keys");
  const nlohmann::json recipe = resolved_recipe_of(document);
  const std::optional<std::string> source = path_at(document, "data.path");
  const bool names_a_source = !names_data_only_as_prepared(document);
  const bool is_same_file = source && record.at("file").is_object() &&
                            record["file"]["path"] == fs::weakly_canonical(fs::absolute(*source)).string();
  for (const auto& [key, value] : recipe.items()) {
    const bool is_excused = (key.starts_with("data.") && (!names_a_source || !text_at(document, key))) ||
                            (key == "data.path" && is_same_file) || (key == "model.pretrained" && has_local_model);
    if (!is_excused && before.value(key, nlohmann::json()) != value) return key;
  }
  return std::nullopt;
}

// A resumed run keeps the data that it began with. A new one gets today's, if the source is at hand.
bool needs_newer_preparation(const yaml::Node& document, const nlohmann::json& record) {
  const yaml::Node* const resumes = find_key(document, "train.resume");
  if (record.value("version", 0) == kPreparationVersion || (resumes != nullptr && resumes->as_bool())) return false;
  const std::optional<std::string> source = path_at(document, "data.path");
  return source ? fs::exists(*source) : !names_data_only_as_prepared(document);
}

}  // namespace

nlohmann::json provenance_of(const yaml::Node& document) {
  return {{"version", kPreparationVersion},
          {"keys", resolved_recipe_of(document)},
          {"tokenizer", local_tokenizer_of(document)},
          {"file", stamp_of(path_at(document, "data.path"))},
          {"eval_file", stamp_of(path_at(document, "data.eval_path"))}};
}

bool need_other_data(const yaml::Node& one, const yaml::Node& other) { return recipe_of(one) != recipe_of(other); }

void inherit_sequence_length(yaml::Node& document, const yaml::Node& saved) {
  const std::optional<std::string> length = text_at(saved, "data.sequence_length");
  if (length && !text_at(document, "data.sequence_length")) document.apply_override("data.sequence_length=" + *length);
}

void inherit_prepared_data(yaml::Node& document, const yaml::Node& saved) {
  const std::optional<std::string> prepared = path_at(saved, "data.prepared");
  if (!prepared || !fs::is_directory(*prepared) || text_at(document, "data.prepared")) return;
  if (recipe_of(saved) == resolved_recipe_of(document)) document.apply_override("data.prepared=" + *prepared);
}

bool names_data_only_as_prepared(const yaml::Node& document) {
  const std::optional<std::string> prepared = path_at(document, "data.prepared");
  if (!prepared || text_at(document, "data.path")) return false;
  const fs::path record = fs::path(*prepared) / "source.json";
  if (fs::exists(record)) return !read_json(record).at("keys").value("data.path", nlohmann::json()).is_null();
  // Without a record, a folder outside the cache is taken for one that the user has put there.
  return !fs::path(*prepared).parent_path().string().ends_with("heddle/prepared");
}

Freshness freshness_of(const yaml::Node& document) {
  const fs::path prepared = path_at(document, "data.prepared").value_or("");
  if (!fs::is_directory(prepared)) return {Verdict::kOtherData, "is not a folder"};
  const std::optional<std::string> pretrained = path_at(document, "model.pretrained");
  if (pretrained && !find_pretrained(document))
    return {Verdict::kOtherData, "has no link to the files of model.pretrained"};

  if (text_at(document, "data.eval_path") && !fs::exists(prepared / "eval")) {
    return {Verdict::kOtherData, "was made without data.eval_path"};
  }

  const bool has_record = fs::exists(prepared / "source.json");
  const bool has_local_model = pretrained && fs::is_directory(*pretrained);
  if (has_local_model && has_other_tokenizer(document, prepared, has_record)) {
    return {Verdict::kOtherData, "was made with another tokenizer than that of model.pretrained"};
  }
  const nlohmann::json record = has_record ? read_json(prepared / "source.json") : nlohmann::json::object();
  if (const auto key = has_record ? other_key(document, record, has_local_model) : std::nullopt) {
    return {Verdict::kOtherData, "was made with " + *key + " = " + record["keys"].value(*key, nlohmann::json()).dump()};
  }
  if (needs_newer_preparation(document, record)) return {Verdict::kOutdated, "was made by another release"};
  if (!has_record) return {};
  const nlohmann::json before = record.value("tokenizer", nlohmann::json());
  const nlohmann::json now = local_tokenizer_of(document);
  if (!before.is_null() && !now.is_null() && before != now) {
    return {Verdict::kOutdated, "was made before the model's tokenizer or its settings last changed"};
  }
  Freshness of_evaluation =
      freshness_of_file(path_at(document, "data.eval_path"), record.value("eval_file", nlohmann::json()));
  if (of_evaluation.verdict != Verdict::kCurrent) return of_evaluation;
  if (names_data_only_as_prepared(document))
    return {Verdict::kCurrent, "was made from " + record["keys"]["data.path"].dump()};
  return freshness_of_file(path_at(document, "data.path"), record["file"]);
}

}  // namespace heddle::finetune
