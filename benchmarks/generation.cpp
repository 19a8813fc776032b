// usage: generation [TOKENS]
//
// Times whole calls of `generate` on a GPU, in bfloat16, for a Llama of SmolLM2's size with fresh float32 weights. A
// call casts the weights, runs prompts of 32 tokens, captures its graph, and adds TOKENS (256) to each prompt.

#include <heddle/heddle.h>
#include <heddle/models/generation.h>
#include <heddle/models/registry.h>
#include <torch/torch.h>

#include <chrono>
#include <iostream>

namespace {

namespace models = heddle::models;

constexpr const char* kSmolLm2 = R"({"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576,
  "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536, "vocab_size": 49152,
  "tie_word_embeddings": true, "max_position_embeddings": 8192})";

// Returns the median of three calls, after one that loads the libraries.
double milliseconds_a_token(models::LanguageModel& model, int64_t batch_size,
                            const models::GenerationOptions& options) {
  const std::vector<models::Tokens> prompts(batch_size, models::Tokens(32, 1));
  std::vector<double> times(4);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    models::generate(model, prompts, options);
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times.begin() + 1, times.end());
  return times[2] / static_cast<double>(options.max_tokens);
}

}  // namespace

int main(int count, char** arguments) try {
  const int64_t tokens = count > 1 ? std::stoll(arguments[1]) : 256;
  for (const bool has_adapters : {false, true}) {
    const auto config = models::read_config<models::LanguageModelConfig>(nlohmann::json::parse(kSmolLm2));
    if (has_adapters) config->lora = heddle::LoraOptions(/*rank=*/16);
    const auto model = config->build({.device = torch::kCUDA});
    const heddle::AutocastGuard autocast(torch::kCUDA, torch::kBFloat16);
    for (const int64_t batch_size : {1, 64}) {
      std::cout << "batch " << batch_size << (has_adapters ? ", adapters of rank 16" : "") << ": "
                << milliseconds_a_token(*model, batch_size, {.max_tokens = tokens}) << " ms a token\n";
    }
    if (has_adapters) continue;
    std::cout << "batch 64, top-p sampling: "
              << milliseconds_a_token(*model, 64, {.max_tokens = tokens, .temperature = 1, .top_p = 0.9})
              << " ms a token\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
