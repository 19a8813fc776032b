#pragma once

// The `chunked` backend: the scores a region at a time, on any device and in any type. Backward computes them again.

#include <heddle/backends/attention/aten/region.h>
#include <heddle/core/attention/result.h>

#include <functional>
#include <vector>

namespace heddle::backends::chunked {

/// A piece of a call is computed as a call of its own.
struct Piece {
  Region box;
  int64_t first_sequence = 0;  ///< its first batch entry or packed sequence, as dropout and expressions count them
  bool is_padded = false;      ///< whether `key_lengths` still hides some of its keys

  [[nodiscard]] AttentionCall of(const AttentionCall& call) const;
  [[nodiscard]] AttentionResult of(const AttentionResult& result) const;
  [[nodiscard]] AttentionGradients of(const AttentionGradients& gradients) const;
};

/// On the CPU, where lengths can be read, returns each packed sequence, or each run of batch entries with its own keys
/// alone. Any other call is one piece. A piece may have no queries or no keys.
std::vector<Piece> pieces_of(const AttentionCall& call);

/// Calls `visit` on regions of at most `budget` scores (or one query's) that cover each query once, with every key that
/// it may see; on the CPU, with none that a layout hides. When `visit` runs out of memory, which it must do before it
/// changes anything, the budget is halved and the region tried again. That would change the order of sums, so it is not
/// done when deterministic, nor in a graph.
void for_each_region(const AttentionCall& call, int64_t budget, const std::function<void(const Region&)>& visit);

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::chunked
