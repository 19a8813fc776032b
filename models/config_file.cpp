#include <c10/util/Exception.h>
#include <heddle/core/files.h>
#include <heddle/core/yaml.h>
#include <heddle/models/config_file.h>

namespace heddle::models {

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
    json.erase("architectures");
    json.erase("transformers_weights");
  }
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

}  // namespace heddle::models
