// usage: model_probe KIND MODEL_FOLDER INPUT OUTPUT, where `main` lists the kinds
//
// Runs a model on the tensors of INPUT and saves what the Python tests compare with transformers and diffusers.

#include <heddle/heddle.h>
#include <heddle/models/generation.h>
#include <heddle/models/generation_config.h>
#include <heddle/models/registry.h>
#include <heddle/models/saving.h>
#include <torch/torch.h>

#include <iostream>

namespace heddle::models {
namespace {

TensorMap with_gradients(const Model& model, const torch::Tensor& loss, const torch::Tensor& logits) {
  loss.backward();
  TensorMap gradients;
  for (const auto& parameter : model.named_parameters()) gradients[parameter.key()] = parameter->grad();
  TensorMap output = export_weights(gradients, model.weight_rules);
  output["loss"] = loss;
  output["logits"] = logits.to(torch::kFloat);
  return output;
}

// With the tensor `on_gpu` a model runs there, under autocast to bfloat16.
torch::Device device_of(const TensorMap& input) { return input.contains("on_gpu") ? torch::kCUDA : torch::kCPU; }

AutocastGuard autocast_for(const TensorMap& input) {
  return {device_of(input).type(), input.contains("on_gpu") ? torch::kBFloat16 : torch::kFloat};
}

std::shared_ptr<LanguageModel> load_language_model(const nlohmann::json& json, const std::string& folder,
                                                   const TensorMap& input) {
  auto model = read_config<LanguageModelConfig>(json)->build({.device = device_of(input), .is_fresh = false});
  model->load_pretrained(open_safetensors(folder));
  model->eval();
  return model;
}

std::vector<int64_t> numbers_in(const torch::Tensor& vector) {
  return {vector.const_data_ptr<int64_t>(), vector.const_data_ptr<int64_t>() + vector.numel()};
}

// The loss is the mean over the `targets` that are not negative. The tokens may have a padding `mask`, or be packed
// sequences of some `lengths`.
TensorMap probe_language_model(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const torch::Device device = device_of(input);
  const auto model = load_language_model(json, folder, input);
  BatchLayout batch;
  if (input.contains("lengths")) batch = BatchLayout::packed(numbers_in(input.at("lengths")), device);
  if (input.contains("mask")) batch.mask = padding_mask(input.at("mask").to(device));
  const torch::Tensor targets = input.at("targets").to(device);
  const auto [loss, logits] = [&] {
    const AutocastGuard autocast = autocast_for(input);
    const torch::Tensor hidden = model->hidden_states(input.at("tokens").to(device), batch);
    return std::pair(model->cross_entropy(hidden, targets.masked_fill(targets < 0, LanguageModel::kIgnored)),
                     model->logits(hidden));
  }();
  return with_gradients(*model, loss, logits);
}

TensorMap probe_generation(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  std::vector<Tokens> prompts;
  for (const torch::Tensor& prompt : input.at("tokens").split_with_sizes(numbers_in(input.at("lengths")))) {
    prompts.push_back(numbers_in(prompt));
  }
  GenerationOptions options;
  if (input.contains("temperature")) {
    options = read_generation_config(read_config_file(folder + "/generation_config.json"),
                                     input.at("temperature").item<double>());
  }
  options.max_tokens = 12;
  std::vector<torch::Tensor> results;
  for (const Tokens& result : generate(*load_language_model(json, folder, input), prompts, options)) {
    results.push_back(torch::tensor(result));
  }
  return {{"tokens", torch::nn::utils::rnn::pad_sequence(results, /*batch_first=*/true, /*padding_value=*/-1)}};
}

// The frozen weights are bfloat16, as on a GPU, and every entry of the adapters is `value`. The key `lora_targets` of
// config.json names the targets.
TensorMap probe_merged(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const auto config = read_config<LanguageModelConfig>(json);
  config->lora = LoraOptions(/*rank=*/1).alpha(1).targets(json.at("lora_targets").get<std::vector<std::string>>());
  const auto model = config->build({.frozen_type = torch::kBFloat16, .is_fresh = false});
  model->load_pretrained(open_safetensors(folder));
  for (const torch::Tensor& parameter : model->parameters()) {
    if (parameter.requires_grad()) parameter.detach().fill_(input.at("value"));
  }
  TensorMap merged;
  for (const auto& [name, tensor] : merged_weights(*model)) merged[name] = tensor.read();
  return merged;
}

TensorMap probe_classifier(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const torch::Device device = device_of(input);
  const auto model = read_config<ClassifierConfig>(json)->build(2, {.device = device});
  const LazyTensors checkpoint = open_safetensors(folder);
  model->load_pretrained(checkpoint);
  for (const std::string& name : model->head_names()) {
    if (checkpoint.contains(name))
      export_weights(*model, model->weight_rules).at(name).copy_(checkpoint.at(name).read());
  }
  model->eval();
  const torch::Tensor tokens = input.at("tokens").to(device);
  const torch::Tensor mask = input.at("mask").to(device);
  const auto [hidden, logits] = [&] {
    const AutocastGuard autocast = autocast_for(input);
    return std::pair(model->hidden_states(tokens, mask), model->logits(tokens, mask).to(torch::kFloat));
  }();
  TensorMap output = with_gradients(*model, -logits.log_softmax(1).select(1, 0).mean(), logits);
  output["hidden_states"] = hidden;
  return output;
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

TensorMap probe_modulated_block(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const torch::Device device(json.at("device").get<std::string>());
  TransformerBlock block(options_from_yaml<TransformerBlockOptions>(yaml::parse(json.at("options").dump())));
  block->to(device, input.at("tokens").scalar_type());
  const TensorMap weights = load_safetensors(folder);
  for (const auto& parameter : block->named_parameters()) parameter->detach().copy_(weights.at(parameter.key()));
  const torch::Tensor tokens = input.at("tokens").to(device).requires_grad_();
  const torch::Tensor modulation = input.at("modulation").to(device).requires_grad_();
  const torch::Tensor result = block->forward_modulated({tokens}, BlockModulation::of_chunks(modulation)).sum();
  result.backward(input.at("gradient").to(device));
  TensorMap output{{"output", result}, {"tokens", tokens.grad()}, {"modulation", modulation.grad()}};
  for (const auto& parameter : block->named_parameters()) output[parameter.key()] = parameter->grad();
  return output;
}

TensorMap probe_copy(const nlohmann::json& /*json*/, const std::string& folder, const TensorMap& /*input*/) {
  return load_safetensors(folder);
}

// Returns each matrix as NF4 decodes it, and its indices under NAME.weight.
TensorMap probe_nf4(const nlohmann::json& /*json*/, const std::string& /*folder*/, const TensorMap& input) {
  TensorMap output;
  for (const auto& [name, matrix] : input) {
    const FusedLinear layer(FusedLinearOptions(matrix.size(1), matrix.size(0)).format(WeightFormat::kNf4));
    layer->set_weight(matrix);
    output[name] = layer->float_weight();
    output[name + ".weight"] = layer->weight;
  }
  return output;
}

// Returns a quantized model's logits, its decoded weights, and under merged.NAME those that it would save.
TensorMap probe_quantized(const nlohmann::json& json, const std::string& folder, const TensorMap& input) {
  const auto config = read_config<LanguageModelConfig>(json);
  config->lora = LoraOptions(/*rank=*/1);
  config->quantize = WeightFormat::kNf4;
  const auto model = config->build({.is_fresh = false});
  model->load_pretrained(open_safetensors(folder));
  model->eval();
  TensorMap output{{"logits", model->logits(model->hidden_states(input.at("tokens"), {}))}};
  for (const auto& [name, tensor] : unrounded_weights(*model, model->weight_rules)) output[name] = tensor.read();
  for (const auto& [name, tensor] : merged_weights(*model)) output["merged." + name] = tensor.read();
  return output;
}

}  // namespace
}  // namespace heddle::models

int main(int count, char** values) try {
  const std::vector<std::string> arguments(values + 1, values + count);
  namespace models = heddle::models;
  const auto probe = std::map{std::pair{std::string("language_model"), &models::probe_language_model},
                              {"generation", models::probe_generation},
                              {"merged", models::probe_merged},
                              {"classifier", models::probe_classifier},
                              {"spatial", models::probe_spatial},
                              {"modulated_block", models::probe_modulated_block},
                              {"copy", models::probe_copy},
                              {"nf4", models::probe_nf4},
                              {"quantized", models::probe_quantized}}
                         .at(arguments.at(0));
  const nlohmann::json json = models::read_config_file(arguments.at(1) + "/config.json");
  heddle::save_safetensors(probe(json, arguments.at(1), heddle::load_safetensors(arguments.at(2))), arguments.at(3));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
