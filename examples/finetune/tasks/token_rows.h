#pragma once

// A language model's prepared data, as rows of `data.sequence_length` inputs.

#include <heddle/examples/finetune/tasks/split.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace heddle::finetune {

/// The tokens that open every text, such as BOS. They also open each window, and each later piece of a long text.
struct Leading {
  /// The inputs before a window's first target: the leading tokens, or else the stream's token before it.
  [[nodiscard]] int64_t context() const { return std::max<int64_t>(std::ssize(tokens), 1); }

  std::vector<int64_t> tokens;
};

struct TokenBatch {
  at::Tensor tokens;             ///< [B, S], or [1, all the examples' tokens] when they are packed
  std::vector<int64_t> lengths;  ///< each packed example's
  at::Tensor targets;            ///< the tokens that count in the loss
  at::Tensor places;             ///< the inputs that predict them, counted through the batch; undefined for all
};

/// Pads a batch of packed examples to one of a few shapes, since each shape needs a CUDA graph. It gets `tokens`
/// tokens, of which the new ones belong to no example, and also examples without tokens and targets that do not count.
void pad_examples(TokenBatch& batch, int64_t tokens);

class TokenRows {
 public:
  virtual ~TokenRows() = default;

  [[nodiscard]] virtual int64_t size() const = 0;
  [[nodiscard]] virtual TokenBatch batch(const std::vector<int64_t>& rows) const = 0;
  [[nodiscard]] virtual int64_t count_targets(const std::vector<int64_t>& rows) const = 0;
};

struct TokenData {
  std::unique_ptr<TokenRows> training;
  std::unique_ptr<TokenRows> held_out;
  bool is_packed = false;  ///< whether either has examples
  std::string summary;     ///< says how much there is of each, and what was cut
};

/// The default of `data.sequence_length` for plain text and the built-in data, and the least for other data.
inline constexpr int64_t kDefaultLength = 128;

/// Returns a length of rows at which no example loses a token.
int64_t fitting_length(const DataSource& data);

/// Maps a run's prepared files. Throws if there is too little to train on and to hold out.
TokenData load_token_rows(const DataSource& data, Split& split, int64_t length);

}  // namespace heddle::finetune
