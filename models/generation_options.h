#pragma once

#include <heddle/models/tokens.h>

#include <functional>

namespace heddle::models {

struct GenerationOptions {
  int64_t max_tokens = 64;  ///< The most new tokens. Generation also stops at the model's context length.
  double temperature = 0;   ///< 0 is greedy decoding. Above 0, tokens are sampled with the default generator.
  int64_t top_k = 0;        ///< Top-k sampling. 0 is off.
  double top_p = 1;         ///< Top-p sampling, applied after top-k.
  Tokens end_tokens;        ///< The EOS tokens. A sequence stops after any of them.
  int64_t vocab_size = 0;   ///< Only ids below this are generated. 0 means the model's whole vocabulary.
  /// Called with a prompt's index and each of its new tokens. On a GPU, the calls come in bursts of a few tokens.
  std::function<void(size_t, int64_t)> on_token;

  double min_p = 0;                  ///< Min-p sampling: the least probability, relative to the highest. 0 is off.
  double repetition_penalty = 1;     ///< Penalizes tokens that have occurred, also in the prompt. 1 is off.
  int64_t no_repeat_ngram_size = 0;  ///< No n-gram of this size may occur twice. 0 is off.
  int64_t min_new_tokens = 0;        ///< End tokens are suppressed until this many tokens have been generated.
  int64_t min_length = 0;            ///< End tokens are suppressed until the text, with its prompt, is this long.
  std::vector<Tokens> banned;        ///< Token sequences that are never generated, like `bad_words_ids`.
  Tokens banned_first;               ///< Tokens that cannot be the first new one, like `begin_suppress_tokens`.
};

}  // namespace heddle::models
