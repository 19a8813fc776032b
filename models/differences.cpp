#include <heddle/models/differences.h>
#include <heddle/models/registry.h>

#include <cmath>
#include <set>

namespace heddle::models {
namespace {

// Returns the entries of `map` that `other` lacks or has otherwise, except those of the `ignored` keys at any level.
yaml::Node entries_unlike(const yaml::Node& map, const yaml::Node& other, const std::set<std::string>& ignored) {
  constexpr auto kMap = yaml::Node::Kind::kMap;
  yaml::Node rest(kMap);
  for (const yaml::Node& entry : map.children()) {
    const yaml::Node* same = other.find(entry.key());
    if (ignored.contains(entry.key()) || (same != nullptr && same->dump() == entry.dump())) continue;
    if (same == nullptr || same->kind() != kMap || entry.kind() != kMap) {
      rest.set(entry.key(), entry);
    } else if (const yaml::Node inner = entries_unlike(entry, *same, ignored); !inner.children().empty()) {
      rest.set(entry.key(), inner);
    }
  }
  return rest;
}

// Gives each attention option that is null the value that it stands for.
yaml::Node spelt_out(yaml::Node settings) {
  yaml::Node attention = *settings.find("attention");
  const auto fill = [&](const char* key, const yaml::Node& value) {
    if (attention.find(key)->kind() == yaml::Node::Kind::kNull) attention.set(key, value);
  };
  const int64_t heads = attention.find("num_heads")->as_integer();
  fill("num_kv_heads", yaml::Node::of(heads));
  fill("head_dim", yaml::Node::of(attention.find("embed_dim")->as_integer() / heads));
  fill("scale", yaml::Node::of(1 / std::sqrt(attention.find("head_dim")->as_number())));
  fill("output_bias", *attention.find("bias"));
  settings.set("attention", attention);
  return settings;
}

}  // namespace

// A backend changes how attention is computed, but not what.
nlohmann::json settings_beyond_json(Config& config) {
  return as_json(entries_unlike(settings_of(config), settings_of(*read_config<Config>(config.to_json())), {"backend"}));
}

nlohmann::json settings_that_differ(Config& config, nlohmann::json theirs) {
  if (dynamic_cast<AutoencoderConfig*>(&config) != nullptr) return {};  // `transformers` has no such model.
  theirs.erase(kOwnKey);
  return as_json(entries_unlike(spelt_out(settings_of(config)), spelt_out(settings_of(*read_config<Config>(theirs))),
                                {"backend", "positions", "dropout", "embedding_dropout", "classifier_dropout"}));
}

}  // namespace heddle::models
