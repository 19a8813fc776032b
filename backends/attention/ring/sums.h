#pragma once

// Computes a rank's blocks, and adds up their results in the accumulation type. In `own`, the call has the rank's
// queries and the whole call's settings.

#include <heddle/backends/attention/ring/blocks.h>
#include <heddle/core/attention/result.h>

#include <array>

namespace heddle::backends::ring {

/// Returns zeros [B, H, S, `width`] in the accumulation type, with the heads inside the tokens.
at::Tensor zero_sums(const at::Tensor& like, int64_t width);

/// Adds `part` to `sum`. Given weights [B, H, S], it multiplies their rows by those.
void accumulate(const at::Tensor& sum, const at::Tensor& part, const at::Tensor& sum_weights = {},
                const at::Tensor& part_weights = {});
void accumulate_cuda(const at::Tensor& sum, const at::Tensor& part, const at::Tensor& sum_weights,
                     const at::Tensor& part_weights);

/// Merges blocks by their log-sum-exps.
class OutputSum {
 public:
  explicit OutputSum(const AttentionCall& own);

  void add(const Block& block, const at::Tensor& keys_and_values);
  /// Returns what the whole call's forward pass would have left for these rows.
  [[nodiscard]] AttentionResult result() const;

 private:
  const AttentionCall& own_;
  at::Tensor output_;
  at::Tensor lse_;
};

/// Keys and values travel side by side as [B, S, Hkv, D + Dv], and so do their gradients. This returns the two as
/// [B, Hkv, S, .].
std::array<at::Tensor, 2> key_and_value(const AttentionCall& own, const at::Tensor& both);

/// The parts of dK and dV that one rank's queries give one rank's keys. With the whole call's `result`, the
/// blocks' gradients simply add up.
class KeyGradients {
 public:
  KeyGradients(const AttentionCall& own, std::vector<Block> blocks);

  /// Computes them, on the rank that has the queries, and adds the parts of dQ to `grad_query`.
  void compute(const AttentionResult& result, const at::Tensor& grad_output, const at::Tensor& keys_and_values,
               const at::Tensor& grad_query) const;
  /// Adds them to `sums` [B, Hkv, S, D + Dv], on the rank that owns the keys.
  void add_to(const at::Tensor& sums) const;

  /// What travels between the two ranks: each block's rows in turn.
  [[nodiscard]] const at::Tensor& rows() const { return rows_; }

 private:
  [[nodiscard]] at::Tensor rows_of(size_t block) const { return rows_.slice(1, starts_[block], starts_[block + 1]); }

  const AttentionCall& own_;
  std::vector<Block> blocks_;
  std::vector<int64_t> starts_{0};
  at::Tensor rows_;
};

/// Returns these rows' part of the sinks' gradient.
at::Tensor differentiate_sinks(const AttentionCall& own, const AttentionResult& result, const at::Tensor& grad_output);

}  // namespace heddle::backends::ring
