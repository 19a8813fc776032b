#include <heddle/core/files.h>
#include <heddle/examples/finetune/tasks/sources.h>
#include <heddle/models/registry.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::finetune {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxFileBytes = uint64_t{1} << 36U;

// The value at a key path, or null.
const yaml::Node* find_path(const yaml::Node& map, const std::string& path) {
  const size_t dot = path.find('.');
  const yaml::Node* child = map.find(path.substr(0, dot));
  return child == nullptr || dot == std::string::npos ? child : find_path(*child, path.substr(dot + 1));
}

std::optional<std::string> text_at(const yaml::Node& document, const std::string& path) {
  const yaml::Node* node = find_path(document, path);
  return node == nullptr || node->kind() == yaml::Node::Kind::kNull ? std::nullopt : std::optional(node->as_string());
}

yaml::Node without(const yaml::Node& map, const std::vector<std::string>& paths, const std::string& prefix = "") {
  if (map.kind() != yaml::Node::Kind::kMap) return map;
  yaml::Node rest = map.emptied();
  for (const yaml::Node& child : map.children()) {
    const std::string path = prefix + child.key();
    if (std::ranges::find(paths, path) == paths.end()) rest.set(child.key(), without(child, paths, path + "."));
  }
  return rest;
}

nlohmann::json read_json(const fs::path& file) {
  nlohmann::json parsed = nlohmann::json::parse(read_file(file, kMaxFileBytes), nullptr, /*allow_exceptions=*/false);
  TORCH_CHECK(parsed.is_structured(), file.string(), " is not valid JSON");
  return parsed;
}

}  // namespace

Sources::Sources(const yaml::Node& document)
    : pretrained_(text_at(document, "model.pretrained")), prepared_(text_at(document, "data.prepared")) {
  if (pretrained_ && (prepared_ || fs::is_directory(*pretrained_))) {
    pretrained_config_ = read_json(pretrained_folder() / "config.json");
  }
}

void Sources::describe_model(yaml::Fields& root, models::Config& config) {
  const std::vector<std::string> fixed = config.fixed_keys();
  const yaml::Description all = [&](yaml::Fields& model) {
    model.optional("pretrained", pretrained_);
    config.describe(model);
  };
  const yaml::Node before = yaml::write(all);
  const bool is_known = !pretrained_config_.empty();
  yaml::Node section = is_pretrained() && !is_known ? without(before, fixed) : before;
  root.optional("model", section);
  if (!root.is_reading()) return;
  yaml::read(section, all);
  const yaml::Node after = yaml::write(all);
  for (const std::string& path : fixed) {
    const std::string own = find_path(before, path)->dump();
    if (is_known && find_path(after, path)->dump() != own) {
      find_path(section, path)
          ->fail("the pretrained model has " + own.substr(0, own.size() - 1) + "; leave this key out");
    }
  }
}

void Sources::describe_data(yaml::Fields& data) {
  data.optional("path", data_path_);
  data.optional("held_out", held_out_);
  data.check(held_out_ > 0 && held_out_ < 1, "held_out", "must be a fraction between 0 and 1");
  data.optional("prepared", prepared_);
}

void Sources::describe_text(yaml::Fields& data) {
  describe_data(data);
  data.optional("encoding", encoding_);
}

int64_t Sources::held_out_of(int64_t count, int64_t fewest) const {
  return std::max(static_cast<int64_t>(held_out_ * static_cast<double>(count)), fewest);
}

fs::path Sources::prepared_folder() const {
  if (!prepared_) throw std::logic_error("the run has not been prepared");
  return *prepared_;
}

fs::path Sources::pretrained_folder() const {
  const fs::path folder = pretrained_ && fs::is_directory(*pretrained_) ? fs::path(*pretrained_) : prepared_folder();
  // An earlier run's folder stands for its model.
  return fs::exists(folder / "config.json") || !fs::exists(folder / "model") ? folder : folder / "model";
}

nlohmann::json Sources::prepared_json(const std::string& file) const { return read_json(prepared_folder() / file); }

at::Tensor Sources::prepared_integers(const std::string& file) const {
  std::string bytes = read_file(prepared_folder() / file, kMaxFileBytes);
  return torch::from_blob(bytes.data(), {static_cast<int64_t>(bytes.size() / sizeof(int32_t))}, torch::kInt)
      .to(torch::kLong);
}

void Sources::save_model(const fs::path& folder, const models::Model& model, models::Config& config,
                         const nlohmann::json& additions) const {
  save_safetensors(export_weights(model, model.weight_rules()), folder / "model.safetensors");
  if (!models::settings_beyond_json(config).children().empty()) {
    std::cout << "Hugging Face's model lacks some of these attention options: load the weights with this run's "
                 "config.yaml.\n";
  }
  nlohmann::json all = pretrained_config_;
  all.update(config.to_json());
  all.update(additions);
  all.erase("torch_dtype");
  all["dtype"] = "float32";
  write_file(folder / "config.json", all.dump(2) + "\n");
  if (!is_prepared()) return;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"}) {
    const fs::path file = (is_pretrained() ? pretrained_folder() : prepared_folder()) / name;
    if (fs::exists(file)) write_file(folder / name, read_file(file, kMaxFileBytes));
  }
}

}  // namespace heddle::finetune
