#pragma once

// LoRA freezes the embedding and the output layer, so a token that the pretrained model never saw cannot be learned.
// peft's remedy, which this follows, is to train those tokens' rows.

#include <heddle/models/tokens.h>
#include <torch/nn/module.h>

namespace heddle::models {

/// Float32 parameters that replace some rows of a frozen table [V, E]. Each is named by its token's number.
class TrainableTokens : public torch::nn::Module {
 public:
  /// The parameters start as the table's rows.
  TrainableTokens(const at::Tensor& table, Tokens numbers);

  /// Returns a copy of the table, of its type and on its device, that has the trained rows.
  [[nodiscard]] at::Tensor written_into(const at::Tensor& table) const;

  Tokens tokens;           ///< ascending, as `parameters()` has their rows
  bool is_enabled = true;  ///< Without it, `written_into` leaves the table as it is.
};

/// Returns those of `candidates` whose rows in a table [V, E] look untrained. Such a row is nearly zero, or nearly
/// parallel to another or to the mean, since the tokens that never occur all get the same updates.
Tokens untrained_among(const Tokens& candidates, const at::Tensor& table);

}  // namespace heddle::models
