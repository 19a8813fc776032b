// Releases 0.1 and 0.2 gave the blocks of GPT-2 and BERT other names.

#include <gtest/gtest.h>
#include <heddle/heddle.h>
#include <heddle/models/registry.h>
#include <torch/torch.h>

#include <sstream>

namespace heddle::models {
namespace {

std::shared_ptr<LanguageModel> tiny_gpt2() {
  const nlohmann::json json{{"model_type", "gpt2"}, {"n_layer", 1}, {"n_embd", 8}, {"n_head", 2}, {"vocab_size", 9}};
  return read_config<LanguageModelConfig>(json)->build({});
}

/// GPT-2's modules, as those releases nested them.
std::shared_ptr<torch::nn::Module> released_gpt2() {
  const auto block = std::make_shared<torch::nn::Module>();
  block->register_module("attention",
                         FusedAttentionWithLayerNorm(FusedAttentionWithLayerNormOptions(8, 2).output_projection(true)));
  block->register_module("norm", FusedNorm(8));
  block->register_module("expand", torch::nn::Linear(8, 32));
  block->register_module("contract", torch::nn::Linear(32, 8));
  auto model = std::make_shared<torch::nn::Module>();
  model->register_module("tokens", torch::nn::Embedding(9, 8));
  model->register_module("positions", torch::nn::Embedding(1024, 8));
  model->register_module("blocks", torch::nn::ModuleList())->push_back(block);
  model->register_module("norm", FusedNorm(8));
  for (const torch::Tensor& parameter : model->parameters()) parameter.detach().normal_();
  return model;
}

TEST(FormerNames, OpenAModelThatTorchSaveWrote) {
  const auto released = released_gpt2();
  std::stringstream file;
  torch::save(released, file);
  auto model = tiny_gpt2();
  torch::load(model, file);
  const TensorMap saved = export_weights(*released);
  ASSERT_EQ(model->parameters().size(), saved.size());
  EXPECT_TRUE(model->named_parameters()["blocks.0.mlp_norm.bias"].equal(saved.at("blocks.0.norm.bias")));
  for (const auto& [name, tensor] : export_weights(*model)) {
    EXPECT_TRUE(tensor.equal(saved.at(former_name(*model, name)))) << name;
  }
}

TEST(FormerNames, FreezeWhatTheyFrozeBefore) {
  const auto model = tiny_gpt2();
  freeze(*model, {"blocks.*.attention", "blocks.0.expand"});
  for (const auto& parameter : model->named_parameters()) {
    const std::string& name = parameter.key();
    EXPECT_EQ(!parameter->requires_grad(),
              name.starts_with("blocks.0.attention") || name.starts_with("blocks.0.mlp.expand"))
        << name;
  }
}

}  // namespace
}  // namespace heddle::models
