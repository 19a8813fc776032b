#include <heddle/models/generation_config.h>
#include <heddle/models/multimodal.h>
#include <heddle/models/settings.h>

namespace heddle::models {
namespace {

// The generation keys that change the text but are not implemented. Each is off when null, empty or at its value here.
const nlohmann::json& unimplemented_keys(bool when_sampling) {
  static const nlohmann::json kKeys = nlohmann::json::parse(R"([
    {"num_beams": 1, "penalty_alpha": 0, "dola_layers": null, "guidance_scale": 1, "constraints": null,
     "force_words_ids": null, "sequence_bias": null, "forced_bos_token_id": null, "forced_eos_token_id": null,
     "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": null,
     "stop_strings": null, "token_healing": false, "watermarking_config": null},
    {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null}
  ])");
  return kKeys[when_sampling ? 1 : 0];
}

void refuse_generation_keys(const nlohmann::json& config, const nlohmann::json& keys) {
  for (const auto& entry : keys.items()) {
    const nlohmann::json value = config.value(entry.key(), nlohmann::json());
    TORCH_CHECK(value.empty() || value == entry.value(), "the model generates with ", entry.key(), " = ", value.dump(),
                ", which is not implemented; remove that key from its generation_config.json or config.json");
  }
}

// `value` is null, a token or a list of tokens.
Tokens tokens_under(const std::string& key, const nlohmann::json& value) {
  Tokens tokens;
  for (const nlohmann::json& token : value) {
    TORCH_CHECK(token.is_number_integer(), "the model's ", key, " holds ", token.dump(), ", which is no token's id");
    tokens.push_back(token.get<int64_t>());
  }
  return tokens;
}

}  // namespace

nlohmann::json generation_config_in(const nlohmann::json& config) {
  const nlohmann::json text = text_config_of(config);
  nlohmann::json result = nlohmann::json::object();
  const auto copy = [&](const std::string& key) {
    for (const nlohmann::json* source : {&text, &config}) {
      if (source->contains(key) && !source->at(key).is_null()) result[key] = source->at(key);
    }
  };
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p",
                          "min_p", "max_length", "max_new_tokens", "min_length", "min_new_tokens", "repetition_penalty",
                          "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"}) {
    copy(key);
  }
  for (const bool when_sampling : {false, true}) {
    for (const auto& entry : unimplemented_keys(when_sampling).items()) copy(entry.key());
  }
  return result;
}

Tokens end_tokens_of(const nlohmann::json& generation_config) {
  return tokens_under("eos_token_id", generation_config.value("eos_token_id", nlohmann::json()));
}

nlohmann::json with_end_tokens(nlohmann::json generation_config, const Tokens& tokens) {
  Tokens ends = end_tokens_of(generation_config);
  for (const int64_t token : tokens) {
    if (std::ranges::count(ends, token) == 0) ends.push_back(token);
  }
  generation_config["eos_token_id"] = ends;
  generation_config.erase("_from_model_config");
  return generation_config;
}

GenerationOptions read_generation_config(const nlohmann::json& generation_config, double temperature) {
  const auto value_of = [&](const char* key) { return generation_config.value(key, nlohmann::json()); };
  const auto count = [&](const char* key) { return read_setting<int64_t>(generation_config, key).value_or(0); };
  refuse_generation_keys(generation_config, unimplemented_keys(false));
  GenerationOptions options{.temperature = temperature, .end_tokens = end_tokens_of(generation_config)};
  options.repetition_penalty = read_real(generation_config, "repetition_penalty", 1);
  options.no_repeat_ngram_size = count("no_repeat_ngram_size");
  options.min_new_tokens = count("min_new_tokens");
  if (value_of("min_new_tokens").is_null()) options.min_length = count("min_length");
  options.banned_first = tokens_under("begin_suppress_tokens", value_of("begin_suppress_tokens"));
  for (const int64_t token : tokens_under("suppress_tokens", value_of("suppress_tokens"))) {
    options.banned.push_back({token});
  }
  for (const nlohmann::json& entry : value_of("bad_words_ids")) {
    const Tokens word = tokens_under("bad_words_ids", entry);
    if (word.size() != 1 || std::ranges::count(options.end_tokens, word[0]) == 0) options.banned.push_back(word);
  }
  if (temperature == 0) return options;
  refuse_generation_keys(generation_config, unimplemented_keys(true));
  options.top_k = std::max<int64_t>(count("top_k"), 0);
  options.top_p = read_real(generation_config, "top_p", 1);
  options.min_p = read_real(generation_config, "min_p", 0);
  return options;
}

}  // namespace heddle::models
