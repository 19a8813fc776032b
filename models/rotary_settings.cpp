#include <heddle/models/rotary_settings.h>
#include <heddle/models/settings.h>

#include <cmath>
#include <set>

namespace heddle::models {
namespace {

constexpr const char* kOriginalKey = "original_max_position_embeddings";

// These are in the order of RotaryScaling.
const std::vector<std::string> kRopeTypes{"default", "linear", "dynamic", "yarn", "longrope", "llama3"};

// DeepSeek's configs give YaRN's factor on cos and sin as a quotient.
std::optional<double> attention_factor_of(const nlohmann::json& parameters, double factor) {
  if (const auto given = read_setting<double>(parameters, "attention_factor")) return given;
  const double above = read_real(parameters, "mscale", 0);
  const double below = read_real(parameters, "mscale_all_dim", 0);
  if (above == 0 || below == 0) return std::nullopt;
  const double growth = std::log(std::max(factor, 1.0)) / 10;
  return (1 + (above * growth)) / (1 + (below * growth));
}

}  // namespace

RotaryOptions read_rotary(nlohmann::json parameters, const nlohmann::json& config, double default_theta) {
  if (parameters.is_null()) parameters = nlohmann::json::object();
  TORCH_CHECK(parameters.is_object(), "the pretrained model's rope_parameters must be an object, but is ",
              parameters.dump());
  const std::set<std::string> known{"rope_type",      "type",        "rope_theta",       "partial_rotary_factor",
                                    "factor",         kOriginalKey,  "attention_factor", "mscale",
                                    "mscale_all_dim", "beta_fast",   "beta_slow",        "truncate",
                                    "short_factor",   "long_factor", "low_freq_factor",  "high_freq_factor"};
  for (const auto& entry : parameters.items()) {
    if (!known.contains(entry.key())) require_setting(parameters, entry.key(), nlohmann::json::array({nullptr}));
  }
  // The families of `transformers` that are built here rotate whole heads, whatever this says.
  for (const nlohmann::json* place : {&std::as_const(parameters), &config}) {
    require_setting(*place, "partial_rotary_factor", {1, nullptr});
  }
  parameters.emplace("rope_type", parameters.value("type", nlohmann::json("default")));
  require_setting(parameters, "rope_type", kRopeTypes);

  RotaryOptions options;
  options.theta(read_real(parameters, "rope_theta", default_theta));
  options.scaling(static_cast<RotaryScaling>(std::ranges::find(kRopeTypes, parameters["rope_type"].get<std::string>()) -
                                             kRopeTypes.begin()));
  if (options.scaling() == RotaryScaling::kNone) return options;

  const int64_t positions = read_size(config, "max_position_embeddings", 0);
  const int64_t original = options.scaling() == RotaryScaling::kDynamic
                               ? positions
                               : read_size(config, kOriginalKey, read_size(parameters, kOriginalKey, positions));
  const double factor = read_real(parameters, "factor", static_cast<double>(positions) / static_cast<double>(original));
  options.original_positions(original).factor(factor).attention_factor(attention_factor_of(parameters, factor));
  options.beta_fast(read_real(parameters, "beta_fast", 32)).beta_slow(read_real(parameters, "beta_slow", 1));
  options.truncate(read_flag(parameters, "truncate", true));
  options.short_factor(parameters.value("short_factor", std::vector<double>()));
  options.long_factor(parameters.value("long_factor", std::vector<double>()));
  options.low_freq_factor(read_real(parameters, "low_freq_factor", 1));
  options.high_freq_factor(read_real(parameters, "high_freq_factor", 4));
  return options;
}

nlohmann::json rotary_to_json(const RotaryOptions& options) {
  nlohmann::json parameters{{"rope_type", kRopeTypes.at(static_cast<size_t>(options.scaling()))},
                            {"rope_theta", options.theta()}};
  if (options.scaling() == RotaryScaling::kNone) return parameters;
  parameters["factor"] = options.factor();
  if (options.scaling() == RotaryScaling::kLinear || options.scaling() == RotaryScaling::kDynamic) return parameters;
  parameters[kOriginalKey] = options.original_positions();
  if (options.scaling() == RotaryScaling::kLlama3) {
    parameters.update(
        {{"low_freq_factor", options.low_freq_factor()}, {"high_freq_factor", options.high_freq_factor()}});
    return parameters;
  }
  if (const std::optional<double>& factor = options.attention_factor()) parameters["attention_factor"] = *factor;
  if (options.scaling() == RotaryScaling::kYarn) {
    parameters.update(
        {{"beta_fast", options.beta_fast()}, {"beta_slow", options.beta_slow()}, {"truncate", options.truncate()}});
  } else {
    parameters.update({{"short_factor", options.short_factor()}, {"long_factor", options.long_factor()}});
  }
  return parameters;
}

}  // namespace heddle::models
