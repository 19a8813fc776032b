#pragma once

// An attention call to test, and the textbook formula for it, which shares no code with the library.

#include <heddle/tests/support/targets.h>

namespace heddle::testing {

struct Shape {
  int64_t batch = 2;
  int64_t heads = 2;
  int64_t queries = 70;
  int64_t keys = -1;  ///< -1: as the queries, and likewise below
  int64_t head_dim = 64;
  int64_t key_heads = -1;
  int64_t value_dim = -1;
};

struct AttentionCase {
  Target target;
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor mask;
  AttentionOptions options;
  Tensor layout;  ///< makes the call block-sparse; the oracle and the formula get it as a mask
  int64_t block_size = 16;
  bool with_lse = false;
  bool is_spatial = false;  ///< the inputs go to `spatial_attention`, as [B, H * D, 1, S]
  Tensors incoming;
  /// Added to every score through one more channel, which must not change the result.
  double logit_offset = 0;

  /// Random inputs that require gradients, with the heads inside the tokens.
  AttentionCase(const Target& where, Shape shape);

  /// Makes the call spatial, on inputs whose channels come first.
  void put_channels_first();

  /// Query, key, value, mask and sinks.
  [[nodiscard]] Tensors inputs() const { return {query, key, value, mask, options.sinks()}; }
  /// `as_plain_attention` calls `attention` whatever the case, with a layout as a mask.
  [[nodiscard]] TensorFunction on(const std::string& backend, bool as_plain_attention = false) const;
  /// A mask that also hides what the layout does.
  [[nodiscard]] Tensor with_layout(const Tensor& given) const;
  [[nodiscard]] Evaluation run() const { return evaluate(on(target.backend), inputs(), incoming); }

  /// Holds the target's result to the accuracy rule, and returns it. For an option that the backend is documented to
  /// lack, expects it to refuse instead, and returns the result of `reference`.
  Evaluation check() const;  // NOLINT(modernize-use-nodiscard): its expectations are its point
};

/// Returns the output and the log-sum-exp. `dropout_mask` may be undefined.
Tensors attention_formula(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask,
                          const AttentionOptions& options, const Tensor& dropout_mask, double logit_offset = 0);

/// The mask that the next call with dropout would draw for scores of these sizes.
Tensor next_dropout_mask(at::IntArrayRef sizes, double dropout_p, torch::Device device);

/// Every backend in the types and on the devices that it serves.
std::vector<Target> every_backend();

}  // namespace heddle::testing
