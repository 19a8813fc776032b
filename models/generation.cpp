#include <c10/util/ScopeExit.h>
#include <heddle/heddle.h>
#include <heddle/models/generation.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

// Maps logits [B, V] to tokens [B, 1].
torch::Tensor choose_tokens(torch::Tensor logits, const GenerationOptions& options) {
  if (options.vocab_size > 0) logits = logits.slice(1, 0, options.vocab_size);
  if (options.temperature == 0) return logits.argmax(1, /*keepdim=*/true);
  const auto [scores, tokens] =
      logits.to(torch::kFloat).topk(std::min(options.top_k > 0 ? options.top_k : INT64_MAX, logits.size(1)));
  const torch::Tensor probabilities = ((scores - scores.slice(1, 0, 1)) / options.temperature).softmax(1);
  const torch::Tensor is_too_unlikely = probabilities.cumsum(1) - probabilities >= options.top_p;
  return tokens.gather(1, probabilities.masked_fill(is_too_unlikely, 0).multinomial(1));
}

}  // namespace

std::vector<Tokens> generate(LanguageModel& model, const std::vector<Tokens>& prompts,
                             const GenerationOptions& options) {
  TORCH_CHECK_VALUE(options.max_tokens >= 0 && options.temperature >= 0 && options.top_k >= 0 && options.top_p > 0 &&
                        options.top_p <= 1,
                    "generate: max_tokens, temperature and top_k must not be negative, and top_p must be in (0, 1]");
  std::vector<int64_t> lengths;
  std::vector<torch::Tensor> rows;
  for (const Tokens& prompt : prompts) {
    TORCH_CHECK_VALUE(!prompt.empty() && std::ssize(prompt) <= model.positions, "generate: a prompt has ",
                      prompt.size(), " tokens, but the model takes from 1 to ", model.positions);
    lengths.push_back(std::ssize(prompt));
    rows.push_back(torch::tensor(prompt));
  }
  std::vector<Tokens> results(prompts.size());
  if (prompts.empty() || options.max_tokens == 0) return results;

  const torch::NoGradGuard no_grad;
  const auto restore_mode =
      c10::make_scope_exit([&model, was_training = model.is_training()] { model.train(was_training); });
  model.eval();
  const torch::Device device = model.parameters().front().device();
  const int64_t longest = std::ranges::max(lengths);
  const int64_t steps = std::min(options.max_tokens, model.positions - longest + 1);
  KvCache cache(std::ssize(prompts), longest + steps - 1, device);
  const torch::Tensor padded = torch::nn::utils::rnn::pad_sequence(rows, /*batch_first=*/true).to(device);
  torch::Tensor last = model.hidden_states(padded, cache.extend(longest, lengths))
                           .index({torch::arange(std::ssize(prompts)), torch::tensor(lengths) - 1});
  const auto has_ended = [&](const Tokens& result) {
    return !result.empty() && std::ranges::count(options.end_tokens, result.back()) > 0;
  };
  for (int64_t step = 1;; ++step) {
    const torch::Tensor next = choose_tokens(model.logits(last), options);
    const torch::Tensor on_host = next.cpu().contiguous();
    for (size_t row = 0; row < results.size(); ++row) {
      if (has_ended(results[row])) continue;
      results[row].push_back(on_host.const_data_ptr<int64_t>()[row]);
      if (options.on_token) options.on_token(row, results[row].back());
    }
    if (step == steps || std::ranges::all_of(results, has_ended)) return results;
    last = model.hidden_states(next, cache.extend(1)).squeeze(1);
  }
}

}  // namespace heddle::models
