#pragma once

// A language model's prepared data, as rows of `data.sequence_length` inputs.

#include <heddle/examples/finetune/tasks/data_source.h>

#include <memory>
#include <vector>

namespace heddle::finetune {

struct TokenBatch {
  at::Tensor tokens;             ///< [B, S], or [1, all the examples' tokens] when they are packed
  std::vector<int64_t> lengths;  ///< each packed example's
  at::Tensor targets;            ///< the tokens that count in the loss
  at::Tensor places;             ///< the inputs that predict them, counted through the batch; undefined for all
};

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

/// Maps a run's prepared files. Throws if there is too little to train on and to hold out.
TokenData load_token_rows(const DataSource& data, int64_t length);

}  // namespace heddle::finetune
