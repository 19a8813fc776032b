#include <heddle/core/files.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/tests/support/errors.h>
#include <heddle/tests/support/files.h>

#include <locale>
#include <random>
#include <sstream>

namespace heddle::yaml {
namespace {

struct Config {
  int64_t steps = 1;
  double rate = 0.5;
  bool causal = false;
  std::string name = "none";
  std::optional<double> scale;
  std::vector<int64_t> sizes;
  std::string precision = "float32";

  void describe(Fields& root) {
    root.optional("steps", steps);
    root.check(steps > 0, "steps", "must be positive");
    root.optional("rate", rate);
    root.optional("causal", causal);
    root.optional("name", name);
    root.section("model", [&](Fields& model) {
      model.optional("scale", scale);
      model.optional("sizes", sizes);
      model.choice("precision", precision, {"float32", "bfloat16"});
    });
  }

  bool operator==(const Config&) const = default;
};

Config config_of(const Node& document) {
  Config config;
  read(document, [&](Fields& root) { config.describe(root); });
  return config;
}

Config config_of(const std::string& text) { return config_of(parse(text, "run.yaml")); }

TEST(Yaml, AnUnknownKeyNamesItsFileItsLineAndTheNearestKey) {
  EXPECT_FAILS("run.yaml:3: model.scael: unknown key; did you mean 'scale'?",
               config_of("steps: 0\nmodel:\n  scael: 2\n"));
  EXPECT_FAILS("unknown value 'bf16'; did you mean 'bfloat16'?", config_of("model: {precision: bf16}"));
  EXPECT_FAILS("run.yaml:2: steps: must be positive", config_of("\nsteps: 0"));
}

TEST(Yaml, SuggestsAKeyOnlyWhenItIsNear) {
  const auto read_key = [](const std::string& key) {
    read(parse(key + ": 1"), [](Fields& fields) {
      int64_t value = 0;
      for (const char* known : {"type", "num_heads", "causal", "dropout", "scale", "eps"})
        fields.optional(known, value);
    });
  };
  for (const char* far : {"rope_theta", "rope_type", "rope_scaling", "num_steps", "lr", "x"}) {
    EXPECT_FAILS("unknown key (valid: type, num_heads,", read_key(far)) << far;
  }
  for (const auto& [near, meant] : {std::pair{"dropout_p", "dropout"},
                                    {"is_causal", "causal"},
                                    {"casual", "causal"},
                                    {"heads", "num_heads"},
                                    {"num-heads", "num_heads"},
                                    {"DROPOUT", "dropout"},
                                    {"epsilon", "eps"}}) {
    EXPECT_FAILS(std::string("did you mean '") + meant + "'?", read_key(near)) << near;
  }
}

TEST(Yaml, ReadsNumbersAndSwitchesAsPeopleWriteThem) {
  for (const char* text : {"10000", "1e4", "010000", "10_000", "+10000", "10000.0"}) {
    EXPECT_EQ(config_of(std::string("steps: ") + text).steps, 10000) << text;
  }
  EXPECT_EQ(config_of("rate: 1e-4").rate, 1e-4);
  for (const char* text : {"true", "yes", "On"}) EXPECT_TRUE(config_of(std::string("causal: ") + text).causal);
}

TEST(Yaml, NeverTurnsATypoIntoADefault) {
  EXPECT_FAILS("expected a whole number, but found '1O'", config_of("steps: 1O"));
  EXPECT_FAILS("expected a whole number", config_of("steps: 1.5"));
  EXPECT_FAILS("expected a finite number", config_of("rate: 0,1"));
  EXPECT_FAILS("expected true or false", config_of("causal: ture"));
  EXPECT_FAILS("expected text, but found no value", config_of("name:"));
  EXPECT_FAILS("model.sizes[1]: expected a whole number", config_of("model: {sizes: [1, x]}"));
}

TEST(Yaml, IgnoresTheLocale) {
  struct DecimalComma : std::numpunct<char> {
    [[nodiscard]] char do_decimal_point() const override { return ','; }
    [[nodiscard]] char do_thousands_sep() const override { return '.'; }
    [[nodiscard]] std::string do_grouping() const override { return "\3"; }
  };
  const std::locale previous = std::locale::global(std::locale(std::locale::classic(), new DecimalComma));
  EXPECT_EQ(config_of("rate: 0.125").rate, 0.125);
  EXPECT_EQ(Node::of(1234.5).as_string(), "1234.5");
  std::locale::global(previous);
}

TEST(Yaml, ReadsByteOrderMarksAndAnyLineEnd) {
  const Config expected{.steps = 2, .name = "\xC3\xA9"};
  EXPECT_EQ(config_of("\xEF\xBB\xBFsteps: 2\r\nname: \xC3\xA9\r\n"), expected);
  EXPECT_EQ(config_of("steps: 2\rname: \xC3\xA9\r"), expected);
  std::string wide = "\xFF\xFE";
  for (const char c : std::string("steps: 2\r\nname: \xE9")) wide += {c, '\0'};
  EXPECT_EQ(config_of(wide), expected);
  EXPECT_EQ(config_of(wide + "\x3D\xD8\x11\xDE").name, "\u00E9\U0001F611");
  EXPECT_FAILS("run.yaml: not text in UTF-8, or in UTF-16", config_of(wide + "\x11\xDE"));
  EXPECT_EQ(config_of("# nothing\n"), Config());
}

TEST(Yaml, ExpandsAliasesAndMerges) {
  const Node document = parse("base: &base {steps: 3, rate: 0.25}\nrun:\n  <<: *base\n  steps: 4\n");
  EXPECT_EQ(config_of(*document.find("run")), (Config{.steps = 4, .rate = 0.25}));
}

TEST(Yaml, RefusesWhatCouldBeReadInTwoWays) {
  EXPECT_FAILS("run.yaml:2: the key 'steps' appears twice", config_of("steps: 1\nsteps: 2"));
  EXPECT_FAILS("run.yaml:3: a second document", config_of("steps: 1\n---\nsteps: 2"));
  EXPECT_FAILS("run.yaml:1: the quote that opens here is not closed", config_of("name: \"a\nsteps: 2\n"));
  EXPECT_FAILS("run.yaml:2: a tab is used as indentation", config_of("model:\n\tscale: 2\n"));
  EXPECT_FAILS("tags such as", config_of("steps: !!int 1"));
}

TEST(Yaml, RefusesTextInALegacyEncoding) {
  EXPECT_EQ(config_of("# caf\xE9\nname: caf\u00E9").name, "caf\u00E9");
  EXPECT_FAILS("run.yaml:1: name: this text is in another encoding", config_of("name: caf\xE9.txt"));
}

TEST(Yaml, NamesWhatPastedTextBringsAlong) {
  EXPECT_FAILS("run.yaml:2: a no-break space", config_of("# a run\nsteps:\u00A01\nrate: 2\n"));
  EXPECT_FAILS("run.yaml:1: a Markdown fence", config_of("```yaml\nsteps: 1\n```\n"));
}

TEST(Yaml, RefusesDocumentsBeyondItsLimits) {
  std::stringstream bomb("a0: &a0 [x]\n", std::ios::out | std::ios::ate);
  for (int n = 1; n < 28; ++n) bomb << "a" << n << ": &a" << n << " [*a" << n - 1 << ", *a" << n - 1 << "]\n";
  EXPECT_FAILS("expand to more than 64 MiB", parse(bomb.str()));
  EXPECT_FAILS("refers to the value that holds it", parse("a: &a [*a]"));
  EXPECT_FAILS("nested deeper than 32", parse(std::string(100, '[') + std::string(100, ']')));
  EXPECT_FAILS("longer than the limit", parse(std::string(kMaxBytes + 1, ' ')));
}

TEST(Yaml, WritesWhatItReads) {
  for (const char* name : {"plain", "null", "true", "1e4", "", "a: b # c", "line\nbreak", R"( "quoted\" )"}) {
    Config config{.steps = 7, .rate = 1e-5, .causal = true, .name = name, .scale = 0.1, .sizes = {1, 2}};
    EXPECT_EQ(config_of(write([&](Fields& root) { config.describe(root); }).dump()), config) << name;
  }
}

TEST(Yaml, OverridesChangeOnlyTheirOwnCopy) {
  const Node original = parse("steps: 2");
  Node document = original;
  for (const char* assignment : {"steps=5", "model.sizes=[3, 4]", "name=a b=c: #d"}) {
    document.apply_override(assignment);
  }
  EXPECT_EQ(config_of(document), (Config{.steps = 5, .name = "a b=c: #d", .sizes = {3, 4}}));
  EXPECT_EQ(config_of(original).steps, 2);
  EXPECT_FAILS("expected key.path=value", document.apply_override("steps"));
  document.apply_override("model.size=1");
  EXPECT_FAILS("argument 'model.size=1': model.size: unknown key", config_of(document));
}

TEST(Yaml, AnOverrideThatOnlyLooksLikeYamlIsTextWhereTextIsWanted) {
  const auto overridden = [](const std::string& assignment) {
    Node document;
    document.apply_override(assignment);
    return config_of(document);
  };
  for (const std::string name :
       {"[draft] a.txt", "[2024]", "[a]/b.txt", "{old}.csv", "{a}", "'tis.txt", "\"A\" side.txt"}) {
    EXPECT_EQ(overridden("name=" + name).name, name);
  }
  EXPECT_EQ(overridden("name='null'").name, "null");
  EXPECT_FAILS("not valid YAML", overridden("model.sizes=[3, 4"));
  EXPECT_FAILS("the key 'scale' appears twice", overridden("model={scale: 1, scale: 2}"));
}

TEST(Yaml, DamagedTextIsReadOrRefused) {
  const std::string text = "steps: &n 2\nname: \"a b\"\nmodel:\n  <<: {scale: *n}\n  sizes: [1, 2]  # c\n";
  const std::string alphabet = " \t\n:-,?[]{}&*!|>'\"%#\\0";
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string damaged = text;
    for (int edit = 0; edit <= trial % 3; ++edit) {
      damaged[random() % text.size()] = alphabet[random() % alphabet.size()];
    }
    try {
      config_of(damaged);
    } catch (const Error& error) {
      ASSERT_TRUE(std::string(error.what()).starts_with("run.yaml")) << damaged << error.what();
      ++refused;
    }
  }
  EXPECT_GT(refused, 2500);
}

TEST(Yaml, LoadNamesTheFile) {
  const testing::TemporaryFolder folder;
  EXPECT_FAILS("absent.yaml", load(folder / "absent.yaml"));
  write_file(folder / "run.yaml", "step: 1");
  EXPECT_FAILS((folder / "run.yaml:1").string(), config_of(load(folder / "run.yaml")));
}

}  // namespace
}  // namespace heddle::yaml
