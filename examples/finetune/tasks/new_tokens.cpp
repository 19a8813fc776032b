#include <heddle/examples/finetune/tasks/new_tokens.h>
#include <heddle/models/adapter_files.h>
#include <torch/torch.h>

#include <iostream>
#include <span>
#include <unordered_set>

namespace heddle::finetune {
namespace {

// Returns those of `candidates` that occur in the data. With `as_target`, only where they count in the loss. The search
// calls no operator, since a DryRun would not compute one.
models::Tokens occurring_in(const DataSource& data, models::Tokens candidates, bool as_target) {
  if (candidates.empty()) return {};
  const torch::Tensor file = data.map("tokens.bin", torch::kInt);
  const std::span tokens(file.const_data_ptr<int32_t>(), file.numel());
  const bool is_masked = as_target && std::filesystem::exists(data.file("counted.bin"));
  const torch::Tensor marks = is_masked ? data.map("counted.bin", torch::kBool) : torch::Tensor();
  data.require_agreement(!is_masked || marks.numel() == file.numel());
  const bool* const counted = is_masked ? marks.const_data_ptr<bool>() : nullptr;
  std::unordered_set<int64_t> absent(candidates.begin(), candidates.end());
  const auto [lowest, highest] = std::ranges::minmax(candidates);
  for (size_t i = 0; i < tokens.size() && !absent.empty(); ++i) {
    if (tokens[i] >= lowest && tokens[i] <= highest && (counted == nullptr || counted[i])) absent.erase(tokens[i]);
  }
  std::erase_if(candidates, [&](int64_t token) { return absent.contains(token); });
  return candidates;
}

// A row that has kept its random start looks like any other. But no text of the model's has ended with these tokens.
models::Tokens unlearned_ends_in(const DataSource& data, const ModelSource& source) {
  return occurring_in(data, source.new_end_tokens_in(data.file("")), /*as_target=*/true);
}

models::Tokens new_tokens_in(const DataSource& data, const models::LanguageModel& model, const ModelSource& source) {
  const models::Tokens added = source.added_tokens();
  models::Tokens found = unlearned_ends_in(data, source);
  for (const models::Tokens& untrained :
       {models::untrained_among(occurring_in(data, added, /*as_target=*/false), model.input_weight()),
        models::untrained_among(occurring_in(data, added, /*as_target=*/true), model.output_weight())}) {
    found.insert(found.end(), untrained.begin(), untrained.end());
  }
  return found;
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

bool is_sure_of_new_tokens(const ModelSource& source, const DataSource& data,
                           const std::filesystem::path& initial_weights) {
  if (!source.config().lora || !source.is_pretrained()) return false;
  if (std::filesystem::exists(initial_weights) && !tokens_trained_in(initial_weights).empty()) return true;
  return data.is_prepared() && !unlearned_ends_in(data, source).empty();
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
