#pragma once

// Chooses the next token of each text in a batch. The texts and all rules are tensors on the model's device, and each
// call changes them in place, so that a CUDA graph can replay it and the host never waits.

#include <ATen/core/Tensor.h>
#include <heddle/models/generation_options.h>

namespace heddle::models {

class Sampler {
 public:
  /// `room` is the most tokens that a text will get, and `vocab_size` is the number of the model's logits.
  Sampler(const std::vector<Tokens>& prompts, GenerationOptions options, int64_t room, int64_t vocab_size,
          at::Device device);

  /// Adds a token to each text, by its logits [B, vocab_size].
  void add_tokens(const at::Tensor& logits);

  /// Returns a view [B, count] of each text's latest tokens.
  [[nodiscard]] at::Tensor latest(int64_t count) const { return texts_.slice(1, texts_.size(1) - count); }

 private:
  /// Returns a mask [B, vocab_size] that is true at each of `tokens` [B, N], and ignores `none_`.
  [[nodiscard]] at::Tensor mask_of(const at::Tensor& tokens) const;
  /// Returns the tokens [B, N] that may not come next, or no tensor if no rule bans any.
  [[nodiscard]] at::Tensor banned_tokens() const;
  [[nodiscard]] at::Tensor choose(const at::Tensor& logits) const;

  GenerationOptions options_;
  int64_t vocab_size_;
  int64_t none_;  ///< the id after the last token's, which stands for no token
  /// [B, longest prompt + room]. The texts end at the last column, after padding, and each new token shifts them.
  at::Tensor texts_;
  at::Tensor added_;         ///< [1]: how many tokens each text has been given
  at::Tensor banned_runs_;   ///< [runs, longest run], ending at the last column, after -1 for any token
  at::Tensor early_tokens_;  ///< [N]: the end tokens, and then those that may not come first
  at::Tensor earliest_;      ///< [B, N]: how many new tokens must precede each of the early tokens
};

}  // namespace heddle::models
