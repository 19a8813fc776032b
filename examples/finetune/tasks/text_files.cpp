#include <c10/util/hash.h>
#include <heddle/examples/finetune/tasks/text_files.h>

#include <nlohmann/json.hpp>

namespace heddle::finetune {

std::string tokenizer_settings_of(const TextFiles& files, bool as_in_0_2) {
  std::string all;
  for (const char* name : models::kTokenizerSettingsFiles) {
    if (files.contains(name)) all += name + files.at(name);
  }
  for (const auto& [name, text] : files) {
    if (!as_in_0_2 && (name == models::kAddedTokensFile || name.starts_with(models::kTemplatesFolder)))
      all += name + text;
  }
  return c10::sha1(all).str();
}

std::string tokenizer_settings_in(const std::filesystem::path& folder) {
  return tokenizer_settings_of(read_text_files(folder));
}

std::vector<int64_t> added_tokens_in(const TextFiles& files) {
  const auto parse = [&](const char* name) {
    return files.contains(name) ? nlohmann::json::parse(files.at(name)) : nlohmann::json::object();
  };
  nlohmann::json tokenizer = parse("tokenizer.json");
  nlohmann::json settings = parse("tokenizer_config.json");
  std::vector<int64_t> tokens;
  for (const nlohmann::json& token : tokenizer["added_tokens"]) tokens.push_back(token.at("id"));
  for (const auto& entry : settings["added_tokens_decoder"].items()) tokens.push_back(std::stoll(entry.key()));
  for (const nlohmann::json& id : parse(models::kAddedTokensFile)) tokens.push_back(id);
  return tokens;
}

std::string plain_tokenizer_config(const std::string& family) {
  nlohmann::json config{{"tokenizer_class", "PreTrainedTokenizerFast"}};
  // For Qwen2, AutoTokenizer overrules that class unless the file has an `auto_map`. This one names no code.
  if (family == "qwen2") config["auto_map"]["AutoTokenizer"] = {nullptr, nullptr};
  return config.dump(2) + "\n";
}

}  // namespace heddle::finetune
