// usage: heddle-own-loop MODEL_FOLDER TOKENS_FILE OUTPUT_FOLDER
//
// Tunes a Hugging Face language model with LoRA on a file of int32 tokens, saves the adapter, loads it again, and
// generates.

#include <heddle/heddle.h>
#include <heddle/models/causal_lm.h>
#include <torch/torch.h>

#include <iostream>

int main(int count, char** arguments) try {
  using heddle::models::CausalLM, heddle::models::CausalLMOptions;
  TORCH_CHECK(count == 4, "usage: heddle-own-loop MODEL_FOLDER TOKENS_FILE OUTPUT_FOLDER");
  const auto tokens = static_cast<int64_t>(std::filesystem::file_size(arguments[2]) / sizeof(int32_t));
  const torch::Tensor windows = torch::from_file(arguments[2], false, tokens, torch::kInt).unfold(0, 65, 64);

  CausalLM model(CausalLMOptions(arguments[1]).lora(heddle::LoraOptions(/*rank=*/8)));
  model->train();
  heddle::FusedAdamW optimizer(model->parameters(), torch::optim::AdamWOptions(/*lr=*/1e-3));
  for (int step = 0; step < 20; ++step) {
    optimizer.zero_grad();
    const torch::Tensor loss = model->loss(windows.index({torch::randint(windows.size(0), {2})}));
    loss.backward();
    optimizer.step();
    std::cout << "loss " << loss.item<double>() << '\n';
  }
  model->save_adapter(arguments[3]);

  CausalLM tuned(CausalLMOptions(arguments[1]).adapter(arguments[3]));
  const heddle::models::Tokens prompt{windows[0][0].item<int64_t>(), windows[0][1].item<int64_t>()};
  std::cout << "tokens " << tuned->generate({prompt}, {.max_tokens = 16})[0] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
