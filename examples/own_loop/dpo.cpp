// usage: heddle-dpo MODEL_FOLDER PAIRS_FILE OUTPUT_FOLDER [ADAPTER_FOLDER]
//
// Trains an adapter by Direct Preference Optimization (Rafailov et al., 2023), from a new one or from ADAPTER_FOLDER.
// The reference model is the same one with its adapter off. PAIRS_FILE is a safetensors file with two tensors
// [pairs, 2, S]: `tokens` has a prompt with its chosen answer and the same with its rejected one, padded on the right,
// and `is_answer` is true at the answers' tokens.

#include <heddle/heddle.h>
#include <heddle/models/causal_lm.h>
#include <torch/torch.h>

#include <iostream>

int main(int count, char** arguments) try {
  namespace models = heddle::models;
  constexpr double kBeta = 0.1;  // A higher one holds the model closer to the reference.
  constexpr int64_t kPairsPerStep = 4;
  TORCH_CHECK(count == 4 || count == 5, "usage: heddle-dpo MODEL_FOLDER PAIRS_FILE OUTPUT_FOLDER [ADAPTER_FOLDER]");
  const heddle::TensorMap pairs = heddle::load_safetensors(arguments[2]);
  models::CausalLMOptions options(arguments[1]);
  models::CausalLM model(count == 5 ? options.adapter(arguments[4]) : options.lora(heddle::LoraOptions(/*rank=*/8)));

  heddle::FusedAdamW optimizer(model->parameters(), torch::optim::AdamWOptions(/*lr=*/1e-4));
  for (int64_t first = 0; first < pairs.at("tokens").size(0); first += kPairsPerStep) {
    const auto batch = [&](const char* name) {
      return pairs.at(name).slice(0, first, first + kPairsPerStep).flatten(0, 1);
    };
    // How much likelier each chosen answer is than the rejected one, as a logarithm.
    const auto margins = [&] {
      const torch::Tensor sums = model->log_probabilities(batch("tokens"), batch("is_answer")).sum(1).view({-1, 2});
      return sums.select(1, 0) - sums.select(1, 1);
    };
    const torch::Tensor reference = [&] {
      const models::AdapterOffGuard off(model);
      return margins();
    }();
    const torch::Tensor loss = -torch::log_sigmoid(kBeta * (margins() - reference)).mean();
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    std::cout << "loss " << loss.item<double>() << '\n';
  }
  model->save_adapter(arguments[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
