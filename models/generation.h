#pragma once

#include <heddle/models/model.h>

namespace heddle::models {

using Tokens = std::vector<int64_t>;

struct GenerationOptions {
  int64_t max_tokens = 64;  ///< Fewer come where the model's positions end.
  double temperature = 0;   ///< 0 takes the likeliest token. Otherwise tokens are drawn from the default generator.
  int64_t top_k = 0;        ///< Only this many of the likeliest tokens are drawn from. 0 is all.
  double top_p = 1;         ///< Of those, only the likeliest that together have this probability are.
  Tokens end_tokens;        ///< A sequence ends with the first of these.
  int64_t vocab_size = 0;   ///< The tokenizer may have fewer tokens than the model. 0 is the model's number.
  /// It hears of each token as it comes, with the number of its prompt.
  std::function<void(size_t, int64_t)> on_token;
};

/// Returns what follows each prompt, from a KV cache and in evaluation mode. The prompts may differ in length. Throws
/// c10::ValueError for a prompt that is empty or too long, or an option that is out of range.
std::vector<Tokens> generate(LanguageModel& model, const std::vector<Tokens>& prompts,
                             const GenerationOptions& options);

}  // namespace heddle::models
