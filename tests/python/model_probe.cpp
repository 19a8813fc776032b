// usage: model_probe gpt2|bert|spatial|copy MODEL_FOLDER INPUT OUTPUT
//
// Runs a model on the tensors of INPUT and saves what the Python tests compare with transformers and diffusers.

#include <heddle/heddle.h>
#include <heddle/models/registry.h>
#include <torch/torch.h>

#include <fstream>
#include <iostream>

namespace heddle::models {
namespace {

TensorMap probe_gpt2(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const auto model = read_config<LanguageModelConfig>(json)->build();
  model->load_pretrained(load_safetensors(folder));
  model->eval();
  const torch::Tensor loss = model->loss(input.at("tokens"), /*exact=*/true);
  loss.backward();
  TensorMap gradients;
  for (const auto& parameter : model->named_parameters()) gradients[parameter.key()] = parameter->grad();
  TensorMap output = export_weights(gradients, model->weight_rules());
  output["loss"] = loss;
  output["logits"] = model->logits(model->hidden_states(input.at("tokens")));
  return output;
}

TensorMap probe_bert(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const auto model = read_config<ClassifierConfig>(json)->build(2);
  model->load_pretrained(load_safetensors(folder));
  model->eval();
  return {{"hidden_states", model->hidden_states(input.at("tokens"), input.at("mask"))}};
}

TensorMap probe_spatial(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const torch::Device device(json.at("device").get<std::string>());
  SpatialAttention block(options_from_yaml<SpatialAttentionOptions>(yaml::parse(json.at("options").dump())));
  load_spatial_attention(*block, load_safetensors(folder), json.at("prefix"));
  block->to(device, input.at("image").scalar_type());
  const torch::Tensor image = input.at("image").to(device).requires_grad_();
  const torch::Tensor result =
      block(image, torch::Tensor(), input.contains("context") ? input.at("context").to(device) : torch::Tensor());
  result.backward(input.at("gradient").to(device));
  TensorMap output{{"output", result}, {"image", image.grad()}};
  for (const auto& parameter : block->named_parameters()) output[parameter.key()] = parameter->grad();
  return output;
}

TensorMap probe_copy(const nlohmann::json& /*json*/, const std::string& folder, const TensorMap& /*input*/) {
  return load_safetensors(folder);
}

}  // namespace
}  // namespace heddle::models

int main(int count, char** values) try {
  const std::vector<std::string> arguments(values + 1, values + count);
  using heddle::models::probe_bert, heddle::models::probe_gpt2, heddle::models::probe_spatial;
  const auto probe = std::map{std::pair{std::string("gpt2"), &probe_gpt2},
                              {"bert", probe_bert},
                              {"spatial", probe_spatial},
                              {"copy", heddle::models::probe_copy}}
                         .at(arguments.at(0));
  const nlohmann::json json = nlohmann::json::parse(std::ifstream(arguments.at(1) + "/config.json"));
  heddle::save_safetensors(probe(json, arguments.at(1), heddle::load_safetensors(arguments.at(2))), arguments.at(3));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
