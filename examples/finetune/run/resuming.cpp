#include <c10/util/hash.h>
#include <heddle/examples/finetune/run/resuming.h>
#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/support/printable.h>
#include <heddle/models/head.h>

#include <iostream>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

// Release 0.1 noted the config alone. The rest is in the data that it was prepared with, or in the run's saved model.
DataNotes data_notes_of_release_0_1(const yaml::Node& config, const fs::path& run) {
  DataNotes data;
  const fs::path prepared = path_at(config, "data.prepared").value_or("");
  const std::optional<std::string> task = text_at(config, "task");
  if (task == "autoencoder") return data;
  for (const fs::path& folder : {prepared, prepared / "model", run / "model"}) {
    if (!data.tokenizer && fs::exists(folder / "tokenizer.json")) data.tokenizer = read_text(folder / "tokenizer.json");
  }
  if (text_at(config, "data.tokenizer") == "bytes" && !fs::exists(prepared / "tokenizer.json")) data.tokenizer = "";
  if (task != "classification") return data;
  if (fs::exists(prepared / "classes.json")) {
    data.classes = read_json(prepared / "classes.json").get<std::vector<std::string>>();
  } else if (fs::exists(run / "model/config.json")) {
    data.classes = models::labels_in(read_json(run / "model/config.json"));
  }
  return data;
}

struct Change {
  std::string key;
  std::string before;
};

// A key that `before` lacks is newer than the checkpoint, which therefore had its default.
void find_changes(const yaml::Node* before, const yaml::Node* defaults, const yaml::Node& now, const std::string& key,
                  std::vector<Change>& changes) {
  if (before == nullptr) before = defaults;
  if (before == nullptr) return;
  if (before->kind() == yaml::Node::Kind::kMap && now.kind() == yaml::Node::Kind::kMap) {
    for (const yaml::Node& child : now.children()) {
      find_changes(before->find(child.key()), defaults != nullptr ? defaults->find(child.key()) : nullptr, child,
                   key.empty() ? child.key() : key + "." + child.key(), changes);
    }
  } else if (before->dump() != now.dump()) {
    changes.push_back({key, as_json(*before).dump()});
  }
}

// Dropout acts only in training, a backend computes the same function, and the checkpoint replaces pretrained weights.
bool changes_the_function(const std::string& key) {
  return key.starts_with("model.") && key != "model.pretrained" && key != "model.config" && !key.ends_with("dropout") &&
         !key.ends_with(".backend");
}

// A model's config.json has settings that no key of a run shows, such as its norms' epsilon.
void require_same_architecture(const models::Config& model, const Metadata& saved_notes) {
  if (!saved_notes.contains("architecture")) return;
  const nlohmann::json before = nlohmann::json::parse(saved_notes.at("architecture"));
  const nlohmann::json now = model.to_json();
  for (const auto& [key, value] : before.items()) {
    const bool is_dropout = key.ends_with("dropout") || key.ends_with("pdrop");
    TORCH_CHECK(is_dropout || now.value(key, value) == value, "train.resume: ", key,
                " in the model's config.json has changed since the checkpoint, whose weights were trained with ",
                value.dump(), "; put it back, or start another run");
  }
}

double held_out_fraction(const yaml::Node& config) {
  return text_at(config, "data.eval_path") ? 0 : find_key(config, "data.held_out")->as_number();
}

// Returns a digest of a few thousand places of each file, so that a large one takes no longer.
std::string sample_of(const DataSource& data) {
  constexpr int64_t kPlaces = 4096;
  std::string sample;
  for (const char* name : {"tokens.bin", "lengths.bin", "counted.bin", "labels.bin", "pixels.bin"}) {
    if (!fs::exists(data.file(name))) continue;
    const at::Tensor bytes = data.map(name, at::kByte);
    const int64_t stride = (2 * (bytes.numel() / kPlaces / 2)) + 1;  // An odd one meets every byte of a token.
    const at::Tensor places = bytes.slice(0, 0, std::nullopt, stride).contiguous();
    sample.append(c10::str(name, bytes.numel())).append(static_cast<const char*>(places.data_ptr()), places.numel());
  }
  return c10::sha1(sample).str();
}

}  // namespace

bool is_same_tokenizer(const std::string& one, const std::string& other) {
  const auto parse = [](const std::string& text) {
    return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  };
  return one == other || parse(one) == parse(other);
}

void require_same_format(const models::Config& model, const yaml::Node& saved_config) {
  const std::optional<std::string> before = text_at(saved_config, "model.quantize");
  TORCH_CHECK(before.has_value() == model.quantize.has_value(),
              "model.quantize has changed since the checkpoint, whose adapters were trained with ",
              before.value_or("null"),
              "; put it back, or start another run with that run's adapter as model.pretrained");
}

Metadata notes_of(RunConfig& config, const models::Model& model) {
  const DataNotes data = config.task->data_notes();
  // An order to overwrite is for one start alone.
  yaml::Node saved_config = config.resolved();
  saved_config.apply_override("train.overwrite=false");
  Metadata notes{{"config", saved_config.dump()},
                 {"architecture", config.task->model_source().config().to_json().dump()}};
  if (const auto name = path_at(saved_config, "model.pretrained"); name && fs::is_directory(*name)) {
    notes["pretrained"] = fs::absolute(config.task->model_source().folder()).string();
  }
  if (const auto file = path_at(saved_config, "model.config")) notes["model_config"] = fs::absolute(*file).string();
  if (const std::string& towers = model.form.checksum_of_other_parts(); !towers.empty()) notes["towers"] = towers;
  if (data.tokenizer) notes["tokenizer"] = *data.tokenizer;
  if (data.tokenizer) notes["tokenizer_settings"] = config.task->model_source().tokenizer_settings();
  if (data.classes) notes["classes"] = nlohmann::json(*data.classes).dump();
  if (data.split) notes["split"] = *data.split;
  if (!data.end_tokens.empty()) notes["end_tokens"] = nlohmann::json(data.end_tokens).dump();
  return notes;
}

void require_same_towers(const models::Model& model, const fs::path& checkpoint) {
  const Metadata header = load_safetensors_metadata(checkpoint);
  const auto noted = header.find("notes/towers");
  TORCH_CHECK(noted == header.end() || noted->second == model.form.checksum_of_other_parts(),
              "model.pretrained has another vision tower, audio tower or mtp weights than the model that ",
              checkpoint.string(), " was trained from, and those are saved with the text model; name that model");
}

DataNotes data_notes_of(const fs::path& checkpoint) try {
  const Metadata header = load_safetensors_metadata(checkpoint);
  const auto note = [&](const std::string& key) {
    const auto found = header.find("notes/" + key);
    return found != header.end() ? std::optional(found->second) : std::nullopt;
  };
  DataNotes data{.tokenizer = note("tokenizer"), .tokenizer_settings = note("tokenizer_settings")};
  if (!data.tokenizer) {
    data = data_notes_of_release_0_1(yaml::parse(header.at("notes/config")), checkpoint.parent_path().parent_path());
  }
  if (const auto classes = note("classes")) {
    data.classes = nlohmann::json::parse(*classes).get<std::vector<std::string>>();
  }
  data.split = note("split");
  data.end_tokens = nlohmann::json::parse(note("end_tokens").value_or("[]")).get<models::Tokens>();
  data.config = note("config");
  return data;
} catch (const std::exception&) {
  return {};
}

void require_same_config(RunConfig& config, const Ranks& ranks) {
  constexpr std::array<std::string_view, 8> kLocal{"model.pretrained", "model.config",         "data.path",
                                                   "data.eval_path",   "data.prepared",        "train.output_dir",
                                                   "train.device",     "train.initial_weights"};
  const std::vector<std::string> texts = ranks.gather(config.resolved().dump());
  for (size_t rank = 1; rank < texts.size(); ++rank) {
    if (texts[rank] == texts[0]) continue;
    const yaml::Node first = yaml::parse(texts[0]);
    const yaml::Node other = yaml::parse(texts[rank]);
    std::vector<Change> changes;
    find_changes(&first, nullptr, other, "", changes);
    for (const auto& [key, of_first] : changes) {
      TORCH_CHECK(std::ranges::count(kLocal, key) > 0, key, " must be the same on every rank, but rank 0 has ",
                  of_first, " and rank ", rank, " has ", as_json(*find_key(other, key)).dump());
    }
  }
}

void require_same_data(RunConfig& config, const Ranks& ranks) {
  if (ranks.size() == 1) return;
  const DataSource data(path_at(config.resolved(), "data.prepared").value_or(""));
  const std::vector<std::string> samples = ranks.gather(sample_of(data));
  for (size_t rank = 1; rank < samples.size(); ++rank) {
    TORCH_CHECK(samples[rank] == samples[0], "every rank must have the same data, but rank ", rank,
                "'s is not rank 0's; give them copies of one data.path, or of one data.prepared");
  }
}

void compare_with_checkpoint(RunConfig& config, const Metadata& saved_notes, const DataNotes& saved_data) {
  constexpr const char* kRemedy =
      "; resume with the run's own config.yaml, or start another run with it as model.pretrained";
  TORCH_CHECK(saved_notes.contains("config"), "train.resume: the checkpoint was not written by heddle-finetune");
  const yaml::Node saved_config = yaml::parse(saved_notes.at("config"));
  yaml::Node defaults;
  defaults.set("model", models::default_settings_of(config.task->model_source().config()));
  std::vector<Change> changes;
  find_changes(&saved_config, &defaults, config.resolved(), "", changes);
  for (const auto& [key, before] : changes) {
    TORCH_CHECK(!changes_the_function(key), "train.resume: ", key,
                " has changed since the checkpoint, whose weights were trained with ", before, kRemedy);
  }
  require_same_architecture(config.task->model_source().config(), saved_notes);
  TORCH_CHECK(held_out_fraction(config.resolved()) <= held_out_fraction(saved_config),
              "train.resume: the run would hold out data that the checkpoint has trained on; keep its data.held_out, "
              "or give a data.eval_path");

  const std::optional<std::string> tokenizer = config.task->data_notes().tokenizer;
  if (tokenizer && saved_data.tokenizer) {
    TORCH_CHECK(is_same_tokenizer(*tokenizer, *saved_data.tokenizer),
                "train.resume: the tokenizer is not the one that the checkpoint's weights were trained with", kRemedy);
    const std::optional<std::string>& settings = saved_data.tokenizer_settings;
    TORCH_CHECK(!settings || config.task->model_source().has_tokenizer_settings(*settings),
                "train.resume: the tokenizer's settings or the chat template have changed since the checkpoint; put "
                "them back, or start another run");
  } else if (tokenizer) {
    std::cerr
        << "heddle-finetune: warning: the checkpoint does not hold its tokenizer or its classes, and its prepared "
           "data is gone, so they are taken to be unchanged\n";
  }
  for (const auto& [key, before] : changes) {
    if (key == "train.resume" || key == "train.overwrite" || key == "train.output_dir") continue;
    std::cerr << "heddle-finetune: " << key << " has changed since the checkpoint; it was "
              << programs::printable(before) << '\n';
  }
}

}  // namespace heddle::finetune
