#include <c10/util/Exception.h>
#include <heddle/core/files.h>
#include <heddle/models/config_file.h>

namespace heddle::models {
namespace {

// Makes the key `heddle` from the config of the run that the model lies in. A model that has left its run still shows
// its tokenizer: release 0.1 gave a model from scratch no special tokens.
nlohmann::json own_key_of_release_0_1(const std::filesystem::path& folder, const nlohmann::json& config) {
  namespace fs = std::filesystem;
  nlohmann::json own = nlohmann::json::object();
  if (!config.contains("transformers_version") && config.value("eos_token_id", nlohmann::json(0)).is_null()) {
    own["tokenizer"] = fs::exists(folder / "tokenizer.json") ? "bpe" : "bytes";
  }
  const fs::path model = fs::canonical(folder);
  const fs::path run = model.parent_path();
  if (model.filename() != "model" || !fs::exists(run / "config.yaml") || !fs::exists(run / "held_out.jsonl"))
    return own;

  nlohmann::json document = as_json(yaml::load(run / "config.yaml"));
  if (document["data"]["tokenizer"] == "bytes") own["tokenizer"] = "bytes";
  nlohmann::json& section = document["model"];
  if (!section.is_object()) return own;
  for (const char* key : {"pretrained", "config", "family", "lora", "quantize", "dropout"}) section.erase(key);
  if (section.value("attention", nlohmann::json()).is_object()) {
    for (const char* key : {"dropout", "backend"}) section["attention"].erase(key);
  }
  own["model"] = section;
  return own;
}

}  // namespace

nlohmann::json read_config_file(const std::filesystem::path& file) {
  constexpr uint64_t kMaxBytes = 1U << 26U;
  // Copying or printing a value takes stack for each of its levels.
  constexpr int kMaxDepth = 2 * yaml::kMaxDepth;
  const auto limit_depth = [&](int depth, auto /*event*/, const auto& /*value*/) {
    TORCH_CHECK(depth <= kMaxDepth, file.string(), " is nested more than ", kMaxDepth, " levels deep");
    return true;
  };
  nlohmann::json json = nlohmann::json::parse(read_file(file, kMaxBytes), limit_depth, /*allow_exceptions=*/false);
  TORCH_CHECK(json.is_object(), file.string(), " is not valid JSON");
  if (json.value("model_type", nlohmann::json()) == kOwnKey && json[kOwnKey].contains("family")) {
    json["model_type"] = json[kOwnKey]["family"];
    json[kOwnKey].erase("family");
    json.erase("architectures");
    json.erase("transformers_weights");
  }
  return json;
}

nlohmann::json read_model_config(const std::filesystem::path& folder) {
  nlohmann::json json = read_config_file(folder / kConfigFile);
  if (!json.contains(kOwnKey)) json[kOwnKey] = own_key_of_release_0_1(folder, json);
  return json;
}

// The Auto classes of `transformers` go by the type, and converters and servers by the architecture. A class such as
// LlamaForCausalLM ignores both, but refuses a name for the weights that is no safetensors file, and quotes it.
void seal(nlohmann::json& config) {
  config[kOwnKey]["family"] = config.at("model_type");
  config["model_type"] = kOwnKey;
  config["architectures"] = {"HeddleModel"};
  config["transformers_weights"] = "only Heddle computes this model, whose settings are under the key 'heddle'";
}

nlohmann::json as_json(const yaml::Node& node, bool all_text) {
  using Kind = yaml::Node::Kind;
  if (node.kind() == Kind::kNull) return nullptr;
  if (node.kind() == Kind::kScalar) {
    const nlohmann::json typed = nlohmann::json::parse(node.dump(), nullptr, /*allow_exceptions=*/false);
    return !all_text && (typed.is_number() || typed.is_boolean()) ? typed : nlohmann::json(node.as_string());
  }
  nlohmann::json json = node.kind() == Kind::kMap ? nlohmann::json::object() : nlohmann::json::array();
  for (const yaml::Node& child : node.children()) {
    (node.kind() == Kind::kMap ? json[child.key()] : json.emplace_back()) = as_json(child, all_text);
  }
  return json;
}

}  // namespace heddle::models
