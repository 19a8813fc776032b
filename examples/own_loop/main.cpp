// usage: heddle-own-loop MODEL_FOLDER TOKENS_FILE OUTPUT_FOLDER
//
// Loads a Hugging Face language model, tunes it with LoRA on a file of int32 tokens, generates, and saves the adapter.

#include <heddle/heddle.h>
#include <heddle/models/adapter.h>
#include <heddle/models/generation.h>
#include <heddle/models/registry.h>
#include <torch/torch.h>

#include <iostream>

int main(int count, char** arguments) try {
  namespace models = heddle::models;
  TORCH_CHECK(count == 4, "usage: heddle-own-loop MODEL_FOLDER TOKENS_FILE OUTPUT_FOLDER");
  const std::filesystem::path folder = arguments[1];
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  const torch::ScalarType type = device.is_cuda() ? torch::kBFloat16 : torch::kFloat;

  const auto config =
      models::read_config<models::LanguageModelConfig>(models::read_config_file(folder / "config.json"));
  config->lora = heddle::LoraOptions(/*rank=*/8);
  const auto model = config->build({.device = device, .frozen_type = type, .is_fresh = false});
  model->load_pretrained(heddle::open_safetensors(folder));

  const auto tokens = static_cast<int64_t>(std::filesystem::file_size(arguments[2]) / sizeof(int32_t));
  const torch::Tensor windows = torch::from_file(arguments[2], false, tokens, torch::kInt).unfold(0, 65, 64);
  heddle::FusedAdamW optimizer(model->parameters(), torch::optim::AdamWOptions(/*lr=*/1e-3));
  for (int step = 0; step < 20; ++step) {
    const torch::Tensor batch = windows.index({torch::randint(windows.size(0), {2})}).to(device, torch::kLong);
    const torch::Tensor loss = [&] {
      const heddle::AutocastGuard autocast(device.type(), type);
      return model->loss(batch);
    }();
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    std::cout << "loss " << loss.item<double>() << '\n';
  }

  const heddle::AutocastGuard autocast(device.type(), type);
  const models::Tokens prompt{windows[0][0].item<int64_t>(), windows[0][1].item<int64_t>()};
  std::cout << "tokens " << models::generate(*model, {prompt}, {.max_tokens = 16})[0] << '\n';
  models::save_adapter(*model, arguments[3], folder);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
