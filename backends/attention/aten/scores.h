#pragma once

// The formula for the scores in differentiable ATen, for the backends that hold them in memory. Without a
// region it takes symbolic sizes, so that it can be traced.

#include <heddle/backends/attention/aten/expressions.h>
#include <heddle/backends/attention/aten/region.h>

#include <limits>
#include <memory>
#include <optional>

namespace heddle::backends {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// [B, H, n, m] as [B, key_heads, H / key_heads * n, m], so that a product with keys need not repeat them.
at::Tensor fold_heads(const at::Tensor& tensor, const c10::SymInt& key_heads);

/// `left` [B, H, n, m] times `right` [B, Hkv, m, k], each head with its key head.
at::Tensor grouped_product(const at::Tensor& left, const at::Tensor& right);

/// For each key, the sum of `rows` [B, H, Sq, D] under `weights` [B, H, Sq, Sk]: [B, key_heads, Sk, D].
at::Tensor sum_over_queries(const at::Tensor& weights, const at::Tensor& rows, int64_t key_heads);

/// The scaled and capped product of a region's queries and keys, in their type.
at::Tensor capped_product(const AttentionCall& call, const at::Tensor& query, const at::Tensor& key);

/// True where a bool mask is false, or a float mask is at its type's lowest value or -inf.
at::Tensor hidden_by(const at::Tensor& mask);

/// Returns the call's keys or values with zeros past `key_lengths`, since a weight of 0 would not hide a NaN there. It
/// copies them only when there are lengths.
at::Tensor without_padding(const AttentionCall& call, const at::Tensor& tokens);

/// Whether ScoreTerms would apply no more than the mask and top-left causality, which a plain softmax can fuse.
bool has_only_mask_and_causality(const AttentionCall& call);

/// What is done to a region's capped product. Each may be absent, and the tensors broadcast to its scores.
struct ScoreTerms {
  std::shared_ptr<ExpressionValues> expressions;
  at::Tensor bias;    ///< to add: the float mask and ALiBi, in the accumulation type
  at::Tensor hidden;  ///< true where the score becomes -inf

  /// Without a region, the terms are those of the whole call.
  explicit ScoreTerms(const AttentionCall& call, const std::optional<Region>& region = {});

  [[nodiscard]] at::Tensor apply(at::Tensor scores) const;
  /// Saves memory, but `vmap` refuses it when the terms are batched and the scores are not.
  [[nodiscard]] at::Tensor apply_in_place(at::Tensor scores) const;
};

}  // namespace heddle::backends
