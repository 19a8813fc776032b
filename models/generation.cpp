#include <c10/util/ScopeExit.h>
#include <heddle/heddle.h>
#include <heddle/models/generation.h>
#include <torch/torch.h>

#include <span>

namespace heddle::models {
namespace {

// Returns the tokens that may not follow a `text`, of which the last `added` tokens are new.
Tokens banned_after(const Tokens& text, int64_t added, const GenerationOptions& options) {
  Tokens banned = added == 0 ? options.banned_first : Tokens();
  const auto ban_end_of = [&](std::span<const int64_t> run) {
    if (!run.empty() && run.size() <= text.size() + 1 && std::equal(run.rbegin() + 1, run.rend(), text.rbegin())) {
      banned.push_back(run.back());
    }
  };
  for (const Tokens& run : options.banned) ban_end_of(run);
  const int64_t size = options.no_repeat_ngram_size;
  for (int64_t first = 0; size > 0 && first <= std::ssize(text) - size; ++first) {
    ban_end_of(std::span(text).subspan(first, size));
  }
  if (added < options.min_new_tokens || std::ssize(text) < options.min_length) {
    banned.insert(banned.end(), options.end_tokens.begin(), options.end_tokens.end());
  }
  return banned;
}

// Applies the penalty and the bans, in place, to the logits [V] of the token after `prompt` and `result`.
void restrain(const torch::Tensor& logits, const Tokens& prompt, const Tokens& result,
              const GenerationOptions& options) {
  Tokens text = prompt;
  text.insert(text.end(), result.begin(), result.end());
  if (const double penalty = options.repetition_penalty; penalty != 1) {
    const torch::Tensor seen = torch::tensor(text).to(logits.device());
    const torch::Tensor scores = logits.gather(0, seen);
    logits.scatter_(0, seen, torch::where(scores < 0, scores * penalty, scores / penalty));
  }
  Tokens banned = banned_after(text, std::ssize(result), options);
  std::erase_if(banned, [&](int64_t token) { return token < 0 || token >= logits.size(0); });
  if (banned.empty()) return;
  logits.index_fill_(0, torch::tensor(banned).to(logits.device()), -std::numeric_limits<float>::infinity());
}

// Maps float32 logits [B, V] to tokens [B, 1].
torch::Tensor choose_tokens(torch::Tensor logits, const GenerationOptions& options) {
  if (options.vocab_size > 0) logits = logits.slice(1, 0, options.vocab_size);
  if (options.temperature == 0) return logits.argmax(1, /*keepdim=*/true);
  const auto [scores, tokens] = logits.topk(std::min(options.top_k > 0 ? options.top_k : INT64_MAX, logits.size(1)));
  const torch::Tensor probabilities = ((scores - scores.slice(1, 0, 1)) / options.temperature).softmax(1);
  const torch::Tensor is_too_unlikely = (probabilities.cumsum(1) - probabilities >= options.top_p)
                                            .logical_or(probabilities < probabilities.slice(1, 0, 1) * options.min_p);
  return tokens.gather(1, probabilities.masked_fill(is_too_unlikely, 0).multinomial(1));
}

}  // namespace

std::vector<Tokens> generate(LanguageModel& model, const std::vector<Tokens>& prompts,
                             const GenerationOptions& options) {
  TORCH_CHECK_VALUE(options.max_tokens >= 0 && options.temperature >= 0 && options.top_k >= 0 && options.top_p > 0 &&
                        options.top_p <= 1,
                    "generate: max_tokens, temperature and top_k must not be negative, and top_p must be in (0, 1]");
  TORCH_CHECK_VALUE(options.repetition_penalty > 0 && options.min_p >= 0 && options.min_p <= 1,
                    "generate: repetition_penalty must be positive, and min_p must be in [0, 1]");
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
    const torch::Tensor logits = model.logits(last).to(torch::kFloat);
    for (int64_t row = 0; row < logits.size(0); ++row) restrain(logits[row], prompts[row], results[row], options);
    const torch::Tensor next = choose_tokens(logits, options);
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
