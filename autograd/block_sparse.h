#pragma once

// Attention on some blocks of the scores. A call that is wrong throws c10::ValueError, which names the function and
// the argument.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/attention_options.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <string>

namespace heddle {

/// The options of SharedOptions, which act on single scores, inside blocks too.
struct BlockSparseAttentionFuncOptions : FunctionOptions<BlockSparseAttentionFuncOptions> {};

/// `attention`, in which the blocks that `layout` leaves out are hidden and cost nothing. `key` and `value` may have
/// fewer heads than `query`, and `mask` applies on top.
///
/// `block_size` is 16, 32, 64 or 128. `layout` is bool or integer, nonzero where a block is computed, and on the
/// inputs' device. It is [Sq / block_size, Sk / block_size], rounded up, with an optional head axis and batch axis in
/// front. It may change with every call.
HEDDLE_API at::Tensor block_sparse_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                             const at::Tensor& layout, int64_t block_size,
                                             const std::optional<at::Tensor>& mask = {},
                                             const BlockSparseAttentionFuncOptions& options = {});

/// Returns the bool layout [B, H, Sq / block_size, Sk / block_size], rounded up, that keeps in each row the `k` blocks
/// whose mean key scores highest against the row's mean query. Of equal scores the first wins. `key` may have fewer
/// heads than `query`. The layout has no gradient, and on a GPU the host does not wait for it.
///
/// With `is_causal`, a row keeps its own block among the `k` and no later one. The row's first query then stands for
/// the mean, so that the choice reads no token that any of its queries may not see.
HEDDLE_API at::Tensor top_k_layout(const at::Tensor& query, const at::Tensor& key, int64_t block_size, int64_t k,
                                   bool is_causal = false);

/// Returns the bool layout that has each block in which a bool or float `mask` [..., Sq, Sk] shows any score. Pass the
/// mask too, to hide the rest of those blocks.
HEDDLE_API at::Tensor layout_from_mask(const at::Tensor& mask, int64_t block_size);

}  // namespace heddle
