#pragma once

#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/models/generation_options.h>

namespace heddle::finetune {

/// What C++ knows of a tokenizer, from a prepared folder: each token's bytes, and the tokens that open and end a text.
class Vocabulary {
 public:
  Vocabulary() = default;
  /// `trained_ends` are further end tokens, which tuned weights have learned from other data.
  Vocabulary(const DataSource& data, const models::Tokens& trained_ends)
      : pieces_(read_json(data.file("pieces.json")).get<decltype(pieces_)>()),
        leading_(data.tokens_listed_in("leading.json")),
        ends_(data.tokens_listed_in("ends.json")) {
    ends_.insert(ends_.end(), trained_ends.begin(), trained_ends.end());
  }

  [[nodiscard]] const models::Tokens& leading() const { return leading_; }
  [[nodiscard]] int64_t size() const { return std::ssize(pieces_); }
  [[nodiscard]] bool is_end(int64_t token) const { return std::ranges::count(ends_, token) > 0; }

  /// Returns the options with this vocabulary's size and ends.
  [[nodiscard]] models::GenerationOptions limiting(models::GenerationOptions options) const {
    options.vocab_size = size();
    options.end_tokens = ends_;
    return options;
  }

  [[nodiscard]] std::string decode(const models::Tokens& tokens) const {
    std::string text;
    for (const int64_t token : tokens) text.append(pieces_.at(token).begin(), pieces_.at(token).end());
    return text;
  }

 private:
  std::vector<std::vector<uint8_t>> pieces_;
  models::Tokens leading_;
  models::Tokens ends_;
};

inline models::Tokens tokens_in(const at::Tensor& vector) {
  const at::Tensor numbers = vector.to(at::kLong).contiguous();
  return {numbers.const_data_ptr<int64_t>(), numbers.const_data_ptr<int64_t>() + numbers.numel()};
}

}  // namespace heddle::finetune
