#pragma once

#include <heddle/models/tokens.h>

#include <functional>

namespace heddle::models {

struct GenerationOptions {
  int64_t max_tokens = 64;  ///< Fewer come where the model's positions end.
  double temperature = 0;   ///< 0 takes the likeliest token. Otherwise tokens are drawn from the default generator.
  int64_t top_k = 0;        ///< Only this many of the likeliest tokens are drawn from. 0 is all.
  double top_p = 1;         ///< Top-p sampling, applied after top-k.
  Tokens end_tokens;        ///< A sequence ends with the first of these.
  int64_t vocab_size = 0;   ///< The tokenizer may have fewer tokens than the model. 0 is the model's number.
  /// Called with a prompt's number and each of its new tokens. A GPU hands them over a few at a time.
  std::function<void(size_t, int64_t)> on_token;

  double min_p = 0;                  ///< No token is drawn that has less than this part of the highest probability.
  double repetition_penalty = 1;     ///< Lowers the logits of the tokens so far, the prompt's too, by this factor.
  int64_t no_repeat_ngram_size = 0;  ///< No run of this many tokens comes twice. 0 is off.
  int64_t min_new_tokens = 0;        ///< No end token comes before this many new ones.
  int64_t min_length = 0;            ///< No end token comes before this many, counted with the prompt's.
  std::vector<Tokens> banned;        ///< No token comes that would complete one of these runs.
  Tokens banned_first;               ///< None of these is the first new token.
};

}  // namespace heddle::models
