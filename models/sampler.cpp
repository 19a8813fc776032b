#include <heddle/models/sampler.h>
#include <torch/torch.h>

#include <algorithm>
#include <numeric>

namespace heddle::models {
namespace {

constexpr int64_t kAnyToken = -1;

// Returns a matrix [rows, width] in which each row ends at the last column.
torch::Tensor aligned_right(const std::vector<Tokens>& rows, int64_t width, int64_t padding) {
  Tokens all;
  for (const Tokens& row : rows) {
    all.insert(all.end(), width - row.size(), padding);
    all.insert(all.end(), row.begin(), row.end());
  }
  return torch::tensor(all).view({std::ssize(rows), width});
}

int64_t longest_of(const std::vector<Tokens>& rows) {
  return std::ssize(*std::ranges::max_element(rows, {}, &Tokens::size));
}

// A GPU gives each row of an argmax to one block of threads, so the rows are first cut into pieces.
torch::Tensor likeliest_in(const torch::Tensor& logits) {
  const int64_t width = std::gcd(logits.size(1), 256);
  const auto [highest, places] = logits.unflatten(1, {-1, width}).max(2);
  const torch::Tensor piece = highest.argmax(1, /*keepdim=*/true);
  return places.gather(1, piece).add_(piece, width);
}

}  // namespace

Sampler::Sampler(const std::vector<Tokens>& prompts, GenerationOptions options, int64_t room, int64_t vocab_size,
                 at::Device device)
    : options_(std::move(options)),
      vocab_size_(options_.vocab_size > 0 ? std::min(options_.vocab_size, vocab_size) : vocab_size),
      none_(vocab_size),
      texts_(aligned_right(prompts, longest_of(prompts) + room, none_).to(device)),
      added_(texts_.new_zeros({1})) {
  const auto is_unknown = [&](int64_t token) { return token < 0 || token >= none_; };
  std::vector<Tokens> runs = options_.banned;
  std::erase_if(runs, [&](const Tokens& run) {
    return run.empty() || std::ssize(run) > texts_.size(1) || std::ranges::any_of(run, is_unknown);
  });
  if (!runs.empty()) banned_runs_ = aligned_right(runs, longest_of(runs), kAnyToken).to(device);

  Tokens early = options_.min_new_tokens > 0 || options_.min_length > 0 ? options_.end_tokens : Tokens();
  const size_t ends = early.size();
  early.insert(early.end(), options_.banned_first.begin(), options_.banned_first.end());
  if (early.empty()) return;
  std::ranges::replace_if(early, is_unknown, none_);
  std::vector<int64_t> earliest;
  for (const Tokens& prompt : prompts) {
    earliest.insert(earliest.end(), ends, std::max(options_.min_new_tokens, options_.min_length - std::ssize(prompt)));
    earliest.insert(earliest.end(), early.size() - ends, 1);
  }
  early_tokens_ = torch::tensor(early).to(device);
  earliest_ = torch::tensor(earliest).view({std::ssize(prompts), -1}).to(device);
}

torch::Tensor Sampler::mask_of(const torch::Tensor& tokens) const {
  return tokens.new_zeros({tokens.size(0), none_ + 1}, torch::kBool).scatter_(1, tokens, 1).slice(1, 0, vocab_size_);
}

torch::Tensor Sampler::banned_tokens() const {
  std::vector<torch::Tensor> banned;
  // A run [..., N] bans its last token in each text that ends with the rest of it.
  const auto ban_ends_of = [&](const torch::Tensor& runs) {
    const torch::Tensor start = runs.slice(-1, 0, -1);
    const torch::Tensor matches = (start == latest(start.size(-1)).unsqueeze(1)).logical_or(start == kAnyToken).all(-1);
    banned.push_back(torch::where(matches, runs.select(-1, -1), none_));
  };
  if (banned_runs_.defined()) ban_ends_of(banned_runs_);
  if (const int64_t size = options_.no_repeat_ngram_size; size > 0 && size <= texts_.size(1)) {
    ban_ends_of(texts_.unfold(1, size, 1));
  }
  if (early_tokens_.defined()) banned.push_back(torch::where(added_ < earliest_, early_tokens_, none_));
  return banned.empty() ? torch::Tensor() : torch::cat(banned, 1);
}

torch::Tensor Sampler::choose(const torch::Tensor& logits) const {
  if (options_.temperature == 0) return likeliest_in(logits);
  const int64_t count = options_.top_k > 0 ? std::min(options_.top_k, vocab_size_) : vocab_size_;
  torch::Tensor scores = logits.to(torch::kFloat);
  torch::Tensor tokens;
  if (count < vocab_size_ || options_.top_p < 1) std::tie(scores, tokens) = scores.topk(count);
  torch::Tensor weights = ((scores - scores.amax(1, /*keepdim=*/true)) / options_.temperature).exp();
  const torch::Tensor is_too_unlikely = weights < options_.min_p;
  if (options_.top_p < 1) {
    const torch::Tensor sums = weights.cumsum(1);
    is_too_unlikely.logical_or_(sums - weights >= sums.slice(1, -1) * options_.top_p);
  }
  const torch::Tensor drawn = weights.masked_fill_(is_too_unlikely, 0).multinomial(1);
  return tokens.defined() ? tokens.gather(1, drawn) : drawn;
}

void Sampler::add_tokens(const torch::Tensor& logits) {
  torch::Tensor scores = logits.slice(1, 0, vocab_size_);
  if (const double penalty = options_.repetition_penalty; penalty != 1) {
    scores = scores.to(torch::kFloat);
    scores = torch::where(mask_of(texts_), torch::where(scores < 0, scores * penalty, scores / penalty), scores);
  }
  if (const torch::Tensor banned = banned_tokens(); banned.defined()) {
    scores = scores.masked_fill(mask_of(banned), -std::numeric_limits<float>::infinity());
  }
  texts_.copy_(torch::cat({texts_.slice(1, 1), choose(scores)}, 1));
  added_.add_(1);
}

}  // namespace heddle::models
