#include <heddle/examples/finetune/tasks/new_tokens.h>
#include <heddle/models/adapter_files.h>
#include <torch/torch.h>

#include <iostream>
#include <set>

namespace heddle::finetune {
namespace {

// Returns whether each token [V] occurs in the data. With `as_target`, only where it counts in the loss.
torch::Tensor occurring_tokens(const DataSource& data, int64_t vocab_size, bool as_target) {
  constexpr int64_t kAtOnce = 1 << 22;
  const torch::Tensor tokens = data.map("tokens.bin", torch::kInt);
  const bool is_masked = as_target && std::filesystem::exists(data.file("counted.bin"));
  const torch::Tensor counted = is_masked ? data.map("counted.bin", torch::kBool) : torch::Tensor();
  torch::Tensor occurs = torch::zeros({vocab_size}, torch::kBool);
  for (int64_t first = 0; first < tokens.numel(); first += kAtOnce) {
    torch::Tensor part = tokens.slice(0, first, first + kAtOnce);
    if (is_masked) part = part.masked_select(counted.slice(0, first, first + kAtOnce));
    occurs.index_fill_(0, part.to(torch::kLong), true);
  }
  return occurs;
}

models::Tokens new_tokens_in(const DataSource& data, const models::LanguageModel& model, const ModelSource& source) {
  const int64_t vocab_size = model.input_weight().size(0);
  const auto among = [&](const torch::Tensor& occurs, models::Tokens tokens) {
    std::erase_if(tokens,
                  [&](int64_t token) { return token < 0 || token >= vocab_size || !occurs[token].item<bool>(); });
    return tokens;
  };
  const torch::Tensor is_input = occurring_tokens(data, vocab_size, /*as_target=*/false);
  const torch::Tensor is_target = occurring_tokens(data, vocab_size, /*as_target=*/true);
  const models::Tokens added = source.added_tokens();
  std::set<int64_t> found;
  for (const models::Tokens& untrained : {models::untrained_among(among(is_input, added), model.input_weight()),
                                          models::untrained_among(among(is_target, added), model.output_weight())}) {
    found.insert(untrained.begin(), untrained.end());
  }
  // A row that has kept its random start looks like any other. But no text of the model's has ended with this token.
  for (const int64_t end : among(is_target, source.new_end_tokens())) found.insert(end);
  return {found.begin(), found.end()};
}

}  // namespace

models::Tokens tokens_trained_in(const std::filesystem::path& weights) {
  if (std::filesystem::is_directory(weights)) return models::read_adapter_config(weights).tokens;
  const std::string prefix = c10::str("model/", models::LanguageModel::kTrainableTokens, ".");
  models::Tokens tokens;
  for (const auto& [name, tensor] : open_safetensors(weights)) {
    if (name.starts_with(prefix)) tokens.push_back(std::stoll(name.substr(prefix.size())));
  }
  return tokens;
}

void train_new_tokens(models::LanguageModel& model, const ModelSource& source, const DataSource& data,
                      const Setup& setup) {
  if (!model.lora || !source.is_pretrained()) return;
  models::Tokens tokens =
      setup.checkpoint.empty() ? new_tokens_in(data, model, source) : tokens_trained_in(setup.checkpoint);
  if (!setup.initial_weights.empty())
    std::ranges::copy(tokens_trained_in(setup.initial_weights), std::back_inserter(tokens));
  if (tokens.empty()) return;
  model.train_tokens(tokens);
  std::cout << "The model has not learned the tokens "
            << c10::Join(", ", model.trainable_tokens.begin()->second->tokens)
            << ", so their rows train beside the adapters\n";
}

}  // namespace heddle::finetune
