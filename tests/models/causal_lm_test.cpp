#include <heddle/models/causal_lm.h>
#include <heddle/models/config_file.h>
#include <heddle/models/registry.h>
#include <heddle/models/saving.h>
#include <heddle/tests/support/files.h>
#include <heddle/tests/support/targets.h>

#include <fstream>

namespace heddle::testing {
namespace {

using models::CausalLM;
using models::CausalLMOptions;

class WholeModel : public OnTarget {
 protected:
  /// Writes a small Llama that ends a text with any of its tokens, and returns the options that load it.
  CausalLMOptions base(bool is_tied = false) {
    nlohmann::json json = nlohmann::json::parse(R"({"model_type": "llama", "num_hidden_layers": 1,
      "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 8, "initializer_range": 0.1,
      "eos_token_id": [0, 1, 2, 3, 4, 5, 6, 7]})");
    json["tie_word_embeddings"] = is_tied;
    const auto fresh = models::read_config<models::LanguageModelConfig>(json)->build({});
    stream_safetensors(models::merged_weights(*fresh), folder_ / "base/model.safetensors");
    write_file(folder_ / "base/config.json", json.dump());
    write_file(folder_ / "base/chat_template.jinja", "{{ messages }}");
    return at(folder_ / "base");
  }

  static CausalLMOptions at(const std::filesystem::path& folder) {
    return CausalLMOptions(folder).device(GetParam().device).precision(GetParam().type);
  }

  static CausalLM tuned(CausalLMOptions options) {
    CausalLM model(options.lora(LoraOptions(/*rank=*/2).targets(std::vector<std::string>{"v_proj", "up_proj"})));
    for (const Tensor& parameter : model->parameters()) {
      if (parameter.requires_grad()) parameter.detach().normal_(0, 0.2);
    }
    return model;
  }

  static bool is_near(const Tensor& actual, const Tensor& expected) {
    return actual.allclose(expected, 0, GetParam().type == torch::kFloat ? 1e-5 : 5e-2);
  }

  TemporaryFolder folder_;
  Tensor tokens_ = torch::arange(18).square().remainder(7).view({2, 9});
};

INSTANTIATE_TEST_SUITE_P(Every, WholeModel,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(WholeModel, GivesTheLogProbabilitiesOfItsLogits) {
  CausalLM model(base());
  const Tensor is_target = torch::arange(18).view({2, 9}) % 3 != 1;
  const Tensor all = model(tokens_).cpu().to(torch::kFloat).log_softmax(2).slice(1, 0, -1);
  const Tensor expected = all.gather(2, tokens_.slice(1, 1).unsqueeze(2)).squeeze(2) * is_target.slice(1, 1);
  EXPECT_TRUE(is_near(model->log_probabilities(tokens_, is_target).cpu(), torch::constant_pad_nd(expected, {1, 0})));
  EXPECT_TRUE(is_near(model->loss(tokens_, is_target).cpu(), -expected.sum() / is_target.slice(1, 1).sum()));
  EXPECT_FAILS("is_target must be bool", model->loss(tokens_, is_target.slice(1, 1)));
  EXPECT_FAILS("must be from 0 to 7, but one is -100", model->loss(tokens_.where(is_target, -100), is_target));
  EXPECT_EQ(model->generate({{1, 2}})[0].size(), 1);
}

TEST_P(WholeModel, IsItsBaseWhileItsAdapterIsOff) {
  const CausalLMOptions options = base();
  CausalLM model = tuned(options);
  const Tensor adapted = model(tokens_);
  {
    const models::AdapterOffGuard outer(model);
    {
      const models::AdapterOffGuard inner(model);
    }
    EXPECT_TRUE(is_near(model(tokens_), CausalLM(options)(tokens_)));
    EXPECT_FALSE(is_near(model(tokens_), adapted));
  }
  EXPECT_TRUE(model(tokens_).equal(adapted));
}

TEST_P(WholeModel, LoadsAgainFromItsAdapterAndFromItsMergedModel) {
  CausalLMOptions options = base();
  CausalLM model = tuned(options);
  model->save_adapter(folder_ / "adapter");
  model->save_model(folder_ / "merged");
  EXPECT_TRUE(CausalLM(options.adapter(folder_ / "adapter"))(tokens_).equal(model(tokens_)));
  EXPECT_TRUE(is_near(CausalLM(at(folder_ / "merged"))(tokens_), model(tokens_)));
  EXPECT_EQ(read_file(folder_ / "merged/chat_template.jinja", 99), "{{ messages }}");
  EXPECT_FAILS("needs LoRA with rank 2", CausalLM(options.lora(LoraOptions(/*rank=*/4))));
  EXPECT_FAILS("holds an adapter", CausalLM(at(folder_ / "adapter")));
  EXPECT_FAILS("which the adapter needs", model->save_model(folder_ / "base"));
  EXPECT_FAILS("holds a model", model->save_adapter(folder_ / "base"));
  EXPECT_FAILS("but type is Int", model->save_model(folder_ / "merged", torch::kInt));
  write_file(folder_ / "merged/added_tokens.json", "{}");
  EXPECT_FAILS("added_tokens.json belongs to another model", model->save_model(folder_ / "merged"));
}

TEST_P(WholeModel, RefusesAnAdapterOverOtherWeightsUnlessItHasNoChecksum) {
  CausalLMOptions options = base();
  CausalLM model = tuned(options);
  base();  // Draws other weights.
  model->save_adapter(folder_ / "adapter");
  EXPECT_FAILS("was trained over other weights", CausalLM(options.adapter(folder_ / "adapter")));
  write_file(folder_ / "adapter/notes.json", R"({"base_checksum": 1})");
  EXPECT_FAILS("notes.json is not as Heddle wrote it", CausalLM{options});
  write_file(folder_ / "adapter/notes.json", "{}");
  EXPECT_FALSE(is_near(CausalLM(options)(tokens_), model(tokens_)));
}

TEST_P(WholeModel, TakesEndTokensAndPositionsFromItsAdapterAndSavesThem) {
  CausalLMOptions options = base();
  write_file(folder_ / "base/generation_config.json", R"({"eos_token_id": 0})");
  tuned(options)->save_adapter(folder_ / "adapter");
  nlohmann::json notes = models::read_config_file(folder_ / "adapter/notes.json");
  notes.update(nlohmann::json::parse(R"({"end_tokens": [1, 2, 3, 4, 5, 6, 7], "model": {"positions": 8}})"));
  write_file(folder_ / "adapter/notes.json", notes.dump());
  const CausalLM loaded(options.adapter(folder_ / "adapter"));
  loaded->save_adapter(folder_ / "again");
  loaded->save_model(folder_ / "merged");
  EXPECT_EQ(models::read_config_file(folder_ / "again/notes.json"), notes);
  for (CausalLM model : {loaded, CausalLM(at(folder_ / "merged"))}) {
    EXPECT_EQ(model->generation_options().end_tokens, (models::Tokens{0, 1, 2, 3, 4, 5, 6, 7}));
    EXPECT_EQ(model->generate({{1, 2}})[0].size(), 1);
    EXPECT_FAILS("with S from 1 to 8", model(tokens_));
  }
  EXPECT_NO_THROW(models::AdapterOffGuard{loaded});
}

TEST_P(WholeModel, KeepsUnfrozenNormsAndATiedTableInItsAdapter) {
  CausalLMOptions options = base(/*is_tied=*/true);
  CausalLM model = tuned(options);
  for (const char* name : {"model.norm.weight", "model.tokens.weight"}) {
    const Tensor parameter = model->named_parameters()[name];
    parameter.set_data(parameter.to(torch::kFloat) * 2);
    parameter.requires_grad_(true);
  }
  EXPECT_FAILS("trains too, which cannot be turned off", models::AdapterOffGuard{model});
  const std::filesystem::path file = folder_ / "adapter/adapter_model.safetensors";
  model->save_adapter(folder_ / "adapter");
  EXPECT_TRUE(CausalLM(options.adapter(folder_ / "adapter"))(tokens_).equal(model(tokens_)));
  // In peft, a table that is saved once is no longer the output layer.
  TensorMap saved = load_safetensors(file);
  ASSERT_EQ(saved.erase("base_model.model.lm_head.weight"), 1);
  save_safetensors(saved, file);
  EXPECT_FAILS("unties model.embed_tokens.weight", CausalLM{options});
}

TEST_P(WholeModel, LoadsAnArchiveOfAnotherPrecisionButNotOfAnotherRank) {
  CausalLMOptions options = base();
  CausalLM model = tuned(CausalLMOptions(options).precision(torch::kFloat));
  torch::save(model, (folder_ / "saved.pt").string());
  CausalLM narrow = tuned(options.precision(torch::kBFloat16));
  torch::load(narrow, (folder_ / "saved.pt").string());
  EXPECT_NEAR(narrow->loss(tokens_).item<double>(), model->loss(tokens_).item<double>(), 0.05);
  CausalLM other(options.lora(LoraOptions(/*rank=*/4).targets(std::vector<std::string>{"v_proj", "up_proj"})));
  EXPECT_FAILS("is [2, 64] for [4, 64]", torch::load(other, (folder_ / "saved.pt").string()));
}

TEST_P(WholeModel, TurnsOffAnAdapterWhoseBaseHasSettingsOfItsOwn) {
  CausalLMOptions options = base();
  nlohmann::json json = models::read_config_file(folder_ / "base/config.json");
  json["heddle"] = {{"model", {{"attention", {{"softcap", 0.5}}}}}};
  write_file(folder_ / "base/config.json", json.dump());
  tuned(options)->save_adapter(folder_ / "adapter");
  const Tensor expected = CausalLM(options)(tokens_);
  CausalLM model(options.adapter(folder_ / "adapter"));
  const models::AdapterOffGuard off(model);
  EXPECT_TRUE(is_near(model(tokens_), expected));
}

TEST_P(WholeModel, WithATowerEndsItsTextsAndIsNotSavedOnceTheTowerHasChanged) {
  const CausalLMOptions options = base();
  nlohmann::json text = models::read_config_file(folder_ / "base/config.json");
  text.update({{"model_type", "gemma3_text"}, {"head_dim", 32}, {"num_key_value_heads", 2}});
  const auto fresh = models::read_config<models::LanguageModelConfig>(text)->build({});
  LazyTensors weights{{"vision_tower.weight", torch::full({8}, 'T', torch::kByte)}};
  for (const auto& [name, weight] : models::merged_weights(*fresh)) weights["language_model." + name] = weight;
  stream_safetensors(weights, folder_ / "base/model.safetensors");
  write_file(folder_ / "base/config.json", nlohmann::json{{"model_type", "gemma3"}, {"text_config", text}}.dump());
  CausalLM model(options);
  EXPECT_EQ(model->generate({{1, 2}})[0].size(), 1);
  model->save_model(folder_ / "saved");

  std::string bytes = read_file(folder_ / "base/model.safetensors", 1'000'000);
  bytes.at(bytes.find("TTTTTTTT")) = 'U';
  std::ofstream(folder_ / "base/model.safetensors", std::ios::binary) << bytes;
  EXPECT_FAILS("vision_tower.weight has changed in its file", model->save_model(folder_ / "later"));
  EXPECT_FALSE(std::filesystem::exists(folder_ / "later/model.safetensors"));
}

}  // namespace
}  // namespace heddle::testing
