// usage: generation [TOKENS]
//
// Times `generate` on a GPU, in bfloat16, for a Llama of SmolLM2's size with fresh float32 weights. A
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

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

// Prints the medians of three calls: the time between two tokens once the graph replays, and that of a whole call.
void time_calls(const std::string& name, models::LanguageModel& model, int64_t batch_size,
                models::GenerationOptions options) {
  // The host reads the first token alone, and the graph is captured before the ninth.
  constexpr int64_t kEarlyTokens = 9;
  const std::vector<models::Tokens> prompts(batch_size, models::Tokens(32, 1));
  models::generate(model, prompts, {.max_tokens = 3, .temperature = options.temperature, .top_p = options.top_p});
  std::array<double, 3> tokens{};
  std::array<double, 3> calls{};
  for (size_t i = 0; i < calls.size(); ++i) {
    std::vector<Clock::time_point> arrivals;
    options.on_token = [&](size_t row, int64_t /*token*/) {
      if (row == 0) arrivals.push_back(Clock::now());
    };
    const Clock::time_point start = Clock::now();
    models::generate(model, prompts, options);
    calls[i] = Milliseconds(Clock::now() - start).count();
    const Milliseconds replays = arrivals.back() - arrivals.at(kEarlyTokens - 1);
    tokens[i] = replays.count() / static_cast<double>(options.max_tokens - kEarlyTokens);
  }
  std::ranges::sort(tokens);
  std::ranges::sort(calls);
  std::cout << "batch " << batch_size << name << ": " << tokens[1] << " ms a token, " << calls[1] << " ms a call\n";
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
      time_calls(has_adapters ? ", adapters of rank 16" : "", *model, batch_size, {.max_tokens = tokens});
    }
    if (!has_adapters) time_calls(", top-p", *model, 64, {.max_tokens = tokens, .temperature = 1, .top_p = 0.9});
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
