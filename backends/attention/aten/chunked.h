#pragma once

// The `chunked` backend: the scores a region at a time, on any device and in any type. Backward computes them again.

#include <heddle/backends/attention/aten/region.h>
#include <heddle/core/attention/result.h>

#include <functional>

namespace heddle::backends::chunked {

/// Calls `visit` on regions of at most `budget` scores (or one query's) that cover each query once, with every key that
/// it may see; on the CPU, with none that a layout hides. When `visit` runs out of memory, which it must do before it
/// changes anything, the budget is halved and the region tried again. That would change the order of sums, so it is not
/// done when deterministic, nor in a graph.
void for_each_region(const AttentionCall& call, int64_t budget, const std::function<void(const Region&)>& visit);

void forward(const AttentionCall& call, const AttentionResult& result);

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients);

}  // namespace heddle::backends::chunked
