#include <heddle/models/layer_pattern.h>
#include <heddle/models/rotary_settings.h>
#include <heddle/models/settings.h>

#include <cmath>

namespace heddle::models {
namespace {

constexpr const char* kOriginalKey = "original_max_position_embeddings";
constexpr const char* kFractionKey = "partial_rotary_factor";

// The names of `rope_type`, in the order of RotaryScaling.
const std::vector<std::string> kRopeTypes{"default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional"};

// DeepSeek's configs give YaRN's factor on cos and sin as a quotient.
std::optional<double> attention_factor_of(const nlohmann::json& parameters, double factor) {
  if (const auto given = read_setting<double>(parameters, "attention_factor")) return given;
  if (parameters["rope_type"] != "yarn") return std::nullopt;
  const double above = read_real(parameters, "mscale", 0);
  const double below = read_real(parameters, "mscale_all_dim", 0);
  if (above == 0 || below == 0) return std::nullopt;
  const double growth = std::log(std::max(factor, 1.0)) / 10;
  return (1 + (above * growth)) / (1 + (below * growth));
}

}  // namespace

RotaryOptions read_rope_parameters(nlohmann::json parameters, const nlohmann::json& config, double default_theta,
                                   bool rotates_fraction) {
  if (parameters.is_null()) parameters = nlohmann::json::object();
  TORCH_CHECK(parameters.is_object(), "the pretrained model's rope_parameters must be an object, but is ",
              parameters.dump());
  parameters.emplace("rope_type", parameters.value("type", nlohmann::json("default")));
  require_setting(parameters, "rope_type", kRopeTypes);

  RotaryOptions options;
  options.theta(read_real(parameters, "rope_theta", default_theta));
  options.scaling(static_cast<RotaryScaling>(std::ranges::find(kRopeTypes, parameters["rope_type"].get<std::string>()) -
                                             kRopeTypes.begin()));
  const nlohmann::json& has_fraction = parameters.contains(kFractionKey) ? parameters : config;
  const bool is_proportional = options.scaling() == RotaryScaling::kProportional;
  if (rotates_fraction || is_proportional) options.fraction(read_real(has_fraction, kFractionKey, 1));
  if (is_proportional) return options.factor(read_real(parameters, "factor", 1));
  if (options.scaling() == RotaryScaling::kNone) return options;

  // With a scaling, a family of `transformers` that rotates whole heads fails on any other part.
  if (!rotates_fraction) require_setting(has_fraction, kFractionKey, {1, nullptr});
  const int64_t positions = read_size(config, "max_position_embeddings", 0);
  const int64_t original = options.scaling() == RotaryScaling::kDynamic
                               ? positions
                               : read_size(config, kOriginalKey, read_size(parameters, kOriginalKey, positions));
  const double factor = read_real(parameters, "factor", static_cast<double>(positions) / static_cast<double>(original));
  options.original_positions(original).factor(factor).attention_factor(attention_factor_of(parameters, factor));
  if (const double beta = read_real(parameters, "beta_fast", 0); beta != 0) options.beta_fast(beta);
  if (const double beta = read_real(parameters, "beta_slow", 0); beta != 0) options.beta_slow(beta);
  options.truncate(read_flag(parameters, "truncate", !parameters.contains("truncate")));
  options.short_factor(parameters.value("short_factor", std::vector<double>()));
  options.long_factor(parameters.value("long_factor", std::vector<double>()));
  options.low_freq_factor(read_real(parameters, "low_freq_factor", 1));
  options.high_freq_factor(read_real(parameters, "high_freq_factor", 4));
  return options;
}

RotaryOptions read_rope_of_layers(nlohmann::json config, const std::string& layer_type, const nlohmann::json& changes,
                                  double default_theta) {
  const nlohmann::json all = config.value("rope_parameters", nlohmann::json());
  TORCH_CHECK(all.empty() || all.contains(LayerPattern::kFull) || all.contains(LayerPattern::kSliding),
              "the pretrained model's rope_parameters must have full_attention and sliding_attention");
  nlohmann::json own = all.contains(layer_type) ? all[layer_type] : nlohmann::json();
  if (changes.is_object()) own.update(changes);
  if (changes.contains("type") && !changes.contains("rope_type")) {
    TORCH_CHECK(changes["type"] == own.value("rope_type", nlohmann::json("default")),
                "the pretrained model's rope_scaling has type = ", changes["type"].dump(),
                ", which transformers ignores in this family; to apply that scaling, rename the key to rope_type, or "
                "else remove rope_scaling");
  }
  // `transformers` ignores these two keys where each type of layer has its own parameters.
  config.erase(kOriginalKey);
  if (own.is_object()) own.erase("truncate");
  return read_rope_parameters(own, config, default_theta);
}

nlohmann::json rope_parameters_of(const RotaryOptions& options, bool rotates_fraction) {
  nlohmann::json parameters{{"rope_type", kRopeTypes.at(static_cast<size_t>(options.scaling()))},
                            {"rope_theta", options.theta()}};
  const bool is_proportional = options.scaling() == RotaryScaling::kProportional;
  if (rotates_fraction || is_proportional) parameters[kFractionKey] = options.fraction();
  if (options.scaling() == RotaryScaling::kNone) return parameters;
  parameters["factor"] = options.factor();
  if (is_proportional || options.scaling() == RotaryScaling::kLinear || options.scaling() == RotaryScaling::kDynamic)
    return parameters;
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
