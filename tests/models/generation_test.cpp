#include <heddle/models/generation.h>
#include <heddle/models/registry.h>
#include <heddle/models/sampler.h>
#include <heddle/tests/support/targets.h>

#include <set>

namespace heddle::testing {
namespace {

using models::Tokens;

constexpr int64_t kVocabulary = 96;

/// A capture that fails only warns.
struct FailOnWarning : c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    EXPECT_FALSE(warning.msg().starts_with("heddle")) << warning.msg();
  }
};

class Generation : public OnTarget {
 protected:
  /// A Llama with 40 positions and large weights, so that its likeliest token stands out.
  static std::shared_ptr<models::LanguageModel> make(const std::string& changes = "{}", bool has_lora = false) {
    nlohmann::json json{{"model_type", "llama"},     {"num_hidden_layers", 2},   {"hidden_size", 128},
                        {"num_attention_heads", 2},  {"num_key_value_heads", 1}, {"intermediate_size", 64},
                        {"vocab_size", kVocabulary}, {"initializer_range", 0.1}, {"max_position_embeddings", 40}};
    json.update(nlohmann::json::parse(changes));
    const auto config = models::read_config<models::LanguageModelConfig>(json);
    if (has_lora) config->lora = LoraOptions(/*rank=*/8);
    auto model = config->build({.device = GetParam().device, .frozen_type = GetParam().type});
    for (const auto& parameter : model->named_parameters()) {
      if (parameter.key().ends_with("lora_B.weight")) parameter->detach().normal_(0, 0.1);
    }
    return model;
  }

  /// Each token must be the likeliest after the whole text before it, up to rounding.
  static void expect_greedy(models::LanguageModel& model, Tokens text, const Tokens& result) {
    const torch::NoGradGuard no_grad;
    for (const int64_t token : result) {
      const Tensor hidden = model.hidden_states(torch::tensor(text).unsqueeze(0).to(GetParam().device), {});
      const Tensor logits = model.logits(hidden)[0][-1].to(torch::kFloat);
      EXPECT_LE((logits.max() - logits[token]).item<double>(), GetParam().type == torch::kFloat ? 1e-4 : 0.15);
      text.push_back(token);
    }
  }

  /// Returns how often each token is drawn from these probabilities.
  static Tensor frequencies(const std::vector<double>& probabilities, const models::GenerationOptions& options) {
    constexpr int64_t kDraws = 4000;
    const int64_t count = std::ssize(probabilities);
    models::Sampler sampler(std::vector(kDraws, Tokens{0}), options, /*room=*/1, count, GetParam().device);
    sampler.add_tokens(torch::tensor(probabilities).log().expand({kDraws, count}).to(GetParam().device));
    return sampler.latest(1).cpu().flatten().bincount({}, count) / static_cast<double>(kDraws);
  }

  AutocastGuard autocast_{GetParam().device, GetParam().type};
  FailOnWarning handler_;
  c10::WarningUtils::WarningHandlerGuard warnings_{&handler_};
};

INSTANTIATE_TEST_SUITE_P(Every, Generation,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat},
                                           Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(Generation, GivesEachPromptOfABatchItsOwnTokensAndItsOwnRoom) {
  for (const bool has_lora : {false, true}) {
    const auto model = make("{}", has_lora);
    const std::vector<Tokens> prompts{{5}, Tokens(35, 7), {1, 2, 3}};
    std::vector<Tokens> streamed(prompts.size());
    const auto on_token = [&](size_t row, int64_t token) { streamed[row].push_back(token); };
    const std::vector<Tokens> results = models::generate(*model, prompts, {.max_tokens = 20, .on_token = on_token});
    EXPECT_EQ(results, streamed);
    for (size_t row = 0; row < prompts.size(); ++row) {
      EXPECT_EQ(results[row].size(), row == 1 ? 6 : 20);
      expect_greedy(*model, prompts[row], results[row]);
    }
  }
}

TEST_P(Generation, ServesRecurrentLayersAndLayersThatReadEarlierKeys) {
  for (const char* family : {R"({"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"],
           "head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2})",
                             R"({"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2,
           "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
           "sliding_window": 4, "head_dim": 64, "global_head_dim": 64, "hidden_size_per_layer_input": 8,
           "vocab_size_per_layer_input": 96, "initializer_range": 0.02, "tie_word_embeddings": false})"}) {
    SCOPED_TRACE(family);
    const auto model = make(family);
    const std::vector<Tokens> prompts{{5}, {1, 2, 3}};
    const std::vector<Tokens> results = models::generate(*model, prompts, {.max_tokens = 12});
    for (size_t row = 0; row < prompts.size(); ++row) expect_greedy(*model, prompts[row], results[row]);
  }
}

TEST_P(Generation, SeesAWeightThatChangedSinceTheLastCall) {
  const auto model = make();
  models::generate(*model, {{5}}, {.max_tokens = 4});
  for (const Tensor& parameter : model->parameters()) parameter.detach().normal_(0, parameter.dim() > 1 ? 0.1 : 1);
  expect_greedy(*model, {5}, models::generate(*model, {{5}}, {.max_tokens = 12})[0]);
}

TEST_P(Generation, EndsEachTextAtItsFirstEndToken) {
  const auto model = make();
  const std::vector<Tokens> prompts{{5}, {1, 2, 3}};
  std::vector<Tokens> expected = models::generate(*model, prompts, {.max_tokens = 20});
  const int64_t end = expected[0][10];
  for (Tokens& result : expected) {
    if (const auto found = std::ranges::find(result, end); found != result.end()) result.erase(found + 1, result.end());
  }
  EXPECT_EQ(models::generate(*model, prompts, {.max_tokens = 20, .end_tokens = {end}}), expected);
}

TEST_P(Generation, CrossesTheBorderOfLongRopeAsTheWholeTextDoes) {
  const nlohmann::json rope{{"rope_type", "longrope"},
                            {"original_max_position_embeddings", 8},
                            {"short_factor", std::vector(32, 1.0)},
                            {"long_factor", std::vector(32, 5.0)}};
  const auto model = make(nlohmann::json{{"rope_parameters", rope}}.dump());
  const std::vector<Tokens> prompts{{1, 2, 3}, {9, 8, 7, 6, 5, 4, 3, 2, 1}};
  const std::vector<Tokens> results = models::generate(*model, prompts, {.max_tokens = 12});
  for (size_t row = 0; row < prompts.size(); ++row) {
    EXPECT_EQ(results[row].size(), 12);
    expect_greedy(*model, prompts[row], results[row]);
  }
}

TEST_P(Generation, DrawsAnewAtEachStepUnderEveryRule) {
  const auto model = make();
  const models::GenerationOptions options{.max_tokens = 30,
                                          .temperature = 100,
                                          .top_k = 50,
                                          .top_p = 0.9,
                                          .end_tokens = {0},
                                          .repetition_penalty = 1.1,
                                          .no_repeat_ngram_size = 1,
                                          .min_new_tokens = 30,
                                          .banned = {{1}, {2, 3}}};
  torch::manual_seed(1);
  const std::vector<Tokens> results = models::generate(*model, {{5}, {5}}, options);
  EXPECT_NE(results[0], results[1]);
  std::set<int64_t> distinct{0, 1, 5};
  distinct.insert(results[0].begin(), results[0].end());
  EXPECT_EQ(distinct.size(), 33);
  torch::manual_seed(1);
  EXPECT_EQ(models::generate(*model, {{5}, {5}}, options), results);
}

TEST_P(Generation, DrawsEachTokenAsOftenAsItsOptionsSay) {
  const auto expect = [](const models::GenerationOptions& options, const std::vector<float>& weights) {
    const Tensor wanted = torch::tensor(weights) / torch::tensor(weights).sum();
    const Tensor drawn = frequencies({0.1, 0.4, 0.2, 0.3}, options);
    EXPECT_TRUE(drawn.allclose(wanted, 0, 0.03) && (drawn == 0).equal(wanted == 0)) << drawn;
  };
  expect({.temperature = 0.5}, {1, 16, 4, 9});
  expect({.temperature = 1, .top_k = 3}, {0, 4, 2, 3});
  expect({.temperature = 1, .top_p = 0.6}, {0, 4, 0, 3});
  expect({.temperature = 1, .top_k = 2, .top_p = 0.5}, {0, 1, 0, 0});
  expect({.temperature = 1, .vocab_size = 3, .min_p = 0.3}, {0, 4, 2, 0});
}

TEST_P(Generation, RefusesATokenThatTheModelLacks) {
  EXPECT_THROW(models::generate(*make(), {{kVocabulary}}, {}), c10::ValueError);
}

}  // namespace
}  // namespace heddle::testing
