// The manual's tables have the YAML keys that the code has, with the same defaults. Run it from the checkout's root.

#include <heddle/examples/finetune/run/config.h>
#include <heddle/tests/support/targets.h>

#include <regex>
#include <set>

namespace heddle::testing {
namespace {

using Cells = std::vector<std::string>;
/// Key paths, each with the numbers or booleans that are given as its default. Prose is left out.
using Defaults = std::map<std::string, std::set<double>>;

/// The first group of each match.
Cells find_all(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  return {std::sregex_token_iterator(text.begin(), text.end(), expression, 1), {}};
}

Cells keys_in(const std::string& cell) { return find_all(cell, "`([a-z_]+(\\.[a-z_]+)?)`"); }

void add_default(Defaults& defaults, const std::string& key, const std::string& text) {
  std::set<double>& values = defaults[key];
  if (text == "true" || text == "false") values.insert(text == "true" ? 1 : 0);
  if (std::regex_match(text, std::regex("-?[0-9][0-9.e-]*"))) values.insert(std::stod(text));
}

/// The rows under a header such as "| Key |", in the first such table after `heading`.
std::vector<Cells> table(const std::string& page, const std::string& heading, const std::string& header) {
  const std::string text = read_file("docs/" + page, 1U << 20U) + "\n";
  const size_t start = text.find("\n| " + header + " |", text.find("# " + heading + "\n"));
  std::vector<Cells> rows;
  for (const std::string& line : find_all(text.substr(start, text.find("\n\n", start) - start), "\n(.*)")) {
    rows.push_back(find_all(line, "\\| ?([^|]*?) ?(?=\\|)"));
  }
  return {rows.begin() + 2, rows.end()};
}

Defaults documented(const std::string& page, const std::string& heading, const std::string& header = "Key",
                    const std::string& prefix = "") {
  Defaults defaults;
  for (const Cells& row : table(page, heading, header)) {
    const Cells keys = keys_in(row.at(0));
    const Cells values = find_all(row.at(1), " ?([^,]+)");
    for (size_t i = 0; i < keys.size(); ++i) {
      add_default(defaults, prefix + keys[i], values.size() == keys.size() ? values[i] : "");
    }
  }
  return defaults;
}

void add_keys(Defaults& defaults, const yaml::Node& map, const std::string& prefix = "") {
  for (const yaml::Node& child : map.children()) {
    add_default(defaults, prefix + child.key(), child.kind() == yaml::Node::Kind::kScalar ? child.as_string() : "");
  }
}

void expect_agreement(const Defaults& manual, const Defaults& code) {
  for (const auto& [key, values] : code) EXPECT_TRUE(manual.contains(key)) << key << " is not in the manual";
  for (const auto& [key, values] : manual) {
    ASSERT_TRUE(code.contains(key)) << key << " is not in the code";
    EXPECT_TRUE(std::ranges::includes(code.at(key), values)) << key << " has another default";
  }
}

/// `keep_prob` is read, and written as `dropout`.
template <typename... Options>
Defaults module_keys() {
  Defaults defaults{{"keep_prob", {}}};
  (add_keys(defaults, to_yaml(Options())), ...);
  defaults.erase("type");
  return defaults;
}

template <typename Options>
Defaults module_keys_without_dropout() {
  Defaults defaults = module_keys<Options>();
  defaults.erase("keep_prob");
  return defaults;
}

TEST(Manual, HasTheKeysOfEachRotaryScaling) {
  using enum RotaryScaling;
  Defaults code;
  for (const RotaryScaling scaling : {kYarn, kLongRope, kLlama3})
    add_keys(code, to_yaml(RotaryOptions().scaling(scaling)));
  expect_agreement(documented("modules.md", "Rotary positions"), code);
}

TEST(Manual, HasEachModulesKeys) {
  expect_agreement(documented("modules.md", "FusedAttention and FusedAttentionWithLayerNorm"),
                   module_keys<FusedAttentionOptions, FusedAttentionWithLayerNormOptions>());
  expect_agreement(documented("modules.md", "GatedDeltaNet"), module_keys_without_dropout<GatedDeltaNetOptions>());
  expect_agreement(documented("modules.md", "FusedMlp"), module_keys_without_dropout<FusedMlpOptions>());
  expect_agreement(documented("modules.md", "FusedNorm"), module_keys_without_dropout<FusedNormOptions>());
  expect_agreement(documented("modules.md", "LinearCrossEntropy"),
                   module_keys_without_dropout<LinearCrossEntropyOptions>());
  expect_agreement(documented("modules.md", "LoRA"), module_keys_without_dropout<LoraOptions>());
  expect_agreement(documented("modules.md", "TransformerBlock"), module_keys<TransformerBlockOptions>());
  expect_agreement(documented("modules.md", "FusedSoftmax"), module_keys<FusedSoftmaxOptions>());
  expect_agreement(documented("block_sparse.md", "The module"), module_keys<BlockSparseAttentionOptions>());
  expect_agreement(documented("modules.md", "SpatialAttention"), module_keys<SpatialAttentionOptions>());
}

TEST(Manual, HasEachPatternsKeys) {
  std::map<std::string, Defaults> manual;
  for (const Cells& row : table("block_sparse.md", "Patterns", "`type`")) {
    Defaults& keys = manual[keys_in(row.at(0)).at(0)] =
        documented("block_sparse.md", "Patterns", "Every pattern's key");
    keys["type"];
    for (const std::string& mention : find_all(row.at(1), "(`[a-z_]+`( \\([^)]*\\))?)")) {
      const Cells value = find_all(mention, "\\((.*)\\)");
      add_default(keys, keys_in(mention).at(0), value.empty() ? "" : value[0]);
    }
  }
  const auto check = [&]<typename Rule> {
    SCOPED_TRACE(Rule::kType);
    Defaults code;
    add_keys(code, to_yaml(BlockPattern{Rule{}}));
    expect_agreement(manual[Rule::kType], code);
  };
  [&]<typename... Rules>(const std::variant<Rules...>&) { (check.operator()<Rules>(), ...); }(patterns::Rule());
  EXPECT_EQ(manual.size(), std::variant_size_v<patterns::Rule>);
}

Defaults run_keys(const std::vector<std::string>& configs) {
  Defaults defaults;
  for (const std::string& config : configs) {
    const yaml::Node resolved = finetune::RunConfig(yaml::parse(config)).resolved();
    for (const yaml::Node& section : resolved.children()) add_keys(defaults, section, section.key() + ".");
  }
  return defaults;
}

TEST(Manual, HasEachTasksKeys) {
  const auto section = [](const std::string& name) {
    return documented("finetune.md", "Keys", "`" + name + "`", name + ".");
  };
  Defaults text = section("train");
  text.merge(section("model"));
  text.merge(section("data"));
  expect_agreement(text, run_keys({"task: language_modelling", "model: {family: qwen3_5_text}",
                                   "{task: classification, model: {pretrained: a/b}}"}));
  Defaults images = section("train");
  images.merge(documented("finetune.md", "Image autoencoders"));
  expect_agreement(images, run_keys({"task: autoencoder"}));
}

}  // namespace
}  // namespace heddle::testing
