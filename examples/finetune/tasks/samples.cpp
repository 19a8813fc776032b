#include <heddle/examples/finetune/tasks/samples.h>
#include <heddle/examples/support/printable.h>
#include <heddle/models/generation.h>

#include <algorithm>
#include <cctype>

namespace heddle::finetune {
namespace {

// The lengths are in bytes, since a token may be one byte or a word.
constexpr int64_t kOpeningBytes = 40;
constexpr int64_t kContinuationBytes = 160;
constexpr int64_t kRepeatBytes = 16;  // No stretch of this length comes twice, or the likeliest text would loop.

bool is_prose(const std::string& text) {
  const auto is_plain = [](unsigned char byte) { return std::isalpha(byte) != 0 || byte == ' ' || byte == ','; };
  return std::ssize(text) >= kOpeningBytes && std::isupper(static_cast<unsigned char>(text[0])) != 0 &&
         std::ranges::all_of(text, is_plain);
}

// Returns a row's tokens, without its padding and its later examples.
models::Tokens first_text_in(const TokenBatch& row) {
  return tokens_in(row.tokens[0].slice(0, 0, row.lengths.empty() ? row.targets.numel() : row.lengths[0]));
}

}  // namespace

Sample::Sample(const TokenRows& held_out, Vocabulary vocabulary, int64_t positions)
    : vocabulary_(std::move(vocabulary)) {
  const TokenBatch first = held_out.batch({0});
  const int64_t uncounted = first.lengths.empty() ? 0 : first.places[0].item<int64_t>();
  is_question_ = uncounted >= std::max<int64_t>(std::ssize(vocabulary_.leading()), 1);
  if (is_question_) {
    prompt_ = tokens_in(first.tokens[0].slice(0, 0, uncounted + 1));
  } else {
    choose_opening(held_out, positions);
  }
}

void Sample::choose_opening(const TokenRows& held_out, int64_t positions) {
  constexpr int64_t kRowsSearched = 64;
  const size_t leading = vocabulary_.leading().size();
  // An opening ends before a space, unless that takes too long, and leaves the model room to go on.
  const auto opening_at = [&](const models::Tokens& text, size_t next) {
    models::Tokens opening;
    for (; next < text.size() && 2 * std::ssize(opening) < positions; ++next) {
      const int64_t bytes = std::ssize(vocabulary_.decode(opening));
      if (bytes >= (vocabulary_.decode({text[next]}).starts_with(' ') ? 1 : 2) * kOpeningBytes) break;
      opening.push_back(text[next]);
    }
    return opening;
  };
  const auto find_paragraph = [&] {
    for (int64_t row = 0; row < std::min(held_out.size(), kRowsSearched); ++row) {
      const models::Tokens text = first_text_in(held_out.batch({row}));
      for (size_t next = leading + 2; next < text.size(); ++next) {
        if (!vocabulary_.decode({text[next - 2], text[next - 1]}).ends_with("\n\n")) continue;
        if (models::Tokens opening = opening_at(text, next); is_prose(vocabulary_.decode(opening))) return opening;
      }
    }
    return opening_at(first_text_in(held_out.batch({0})), leading);
  };
  prompt_ = find_paragraph();
  prompt_.insert(prompt_.begin(), vocabulary_.leading().begin(), vocabulary_.leading().end());
}

std::string Sample::heading() const {
  const char* const title = is_question_ ? "Sample: the answer to a held-out prompt\n"
                                         : "Sample: the likeliest continuation of a [held-out opening]\n";
  return title + (is_question_ ? programs::printable(vocabulary_.decode(prompt_), "\n\t") + "\n" : "");
}

std::string Sample::written_by(models::LanguageModel& model) const {
  constexpr int64_t kAnswerTokens = 48;
  const std::string prompt = vocabulary_.decode(prompt_);
  const auto tokens_for = [&](int64_t bytes) {
    return std::min(bytes, bytes * std::ssize(prompt_) / std::max<int64_t>(std::ssize(prompt), 1));
  };
  models::GenerationOptions options{.max_tokens = kAnswerTokens};
  if (!is_question_) {
    options.max_tokens = std::max(tokens_for(kContinuationBytes), int64_t{1});
    options.no_repeat_ngram_size = std::max(tokens_for(kRepeatBytes), int64_t{3});
  }
  models::Tokens tokens = models::generate(model, {prompt_}, vocabulary_.limiting(options))[0];
  if (vocabulary_.is_end(tokens.back())) tokens.pop_back();
  return programs::printable((is_question_ ? "" : "[" + prompt + "]") + vocabulary_.decode(tokens), "\n\t") + "\n";
}

std::string Sample::before(models::LanguageModel& model) {
  before_ = "--- before training:\n" + written_by(model);
  return heading() + before_;
}

std::string Sample::after(models::LanguageModel& model) const {
  return heading() + before_ + "--- after training:\n" + written_by(model);
}

}  // namespace heddle::finetune
