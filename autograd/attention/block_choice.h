#pragma once

// The choice of a block layout from Q and K, for `top_k_layout` and the pattern `top_k`.

#include <heddle/autograd/support/checks.h>

#include <cstdint>

namespace heddle::autograd {

struct BlockChoice {
  int64_t block_size = 0;
  int64_t k = 0;
  bool is_causal = false;
  /// The attention call's mask and key lengths, which are optional. A key that they hide from every query is padding,
  /// and has no part in the choice.
  at::Tensor mask;
  at::Tensor key_lengths;
  /// Whether the keys are known to be another sequence's, so that their padding says nothing about the queries.
  bool is_cross_attention = false;
};

/// Checks `query` and `key` as `attention` does, and returns the layout with their leading axes.
at::Tensor choose_blocks(const Checks& check, const at::Tensor& query, const at::Tensor& key,
                         const BlockChoice& choice);

}  // namespace heddle::autograd
