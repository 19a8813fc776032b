#pragma once

// Block-sparse attention. A call that is wrong throws c10::ValueError, which names the function and the argument.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/attention_options.h>
#include <heddle/core/api.h>
#include <torch/arg.h>

#include <cstdint>
#include <optional>
#include <string>

namespace heddle {

/// The options of `block_sparse_attention`, which SharedOptions describes. The causal mask and the windows apply to
/// each token, also inside a block.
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

/// Returns the bool layout [B, H, Sq / block_size, Sk / block_size], rounded up, that keeps, for each block of queries,
/// the `k` blocks of keys whose mean has the highest dot product with the queries' mean. Ties go to the earlier block.
/// `key` may have fewer heads than `query`. The layout has no gradient, and the call does not synchronize with the GPU.
///
/// With `is_causal`, a block of queries keeps its diagonal block, as one of the `k`, and no later block. Its first
/// query is then used instead of its mean, so that no output depends on a later token.
HEDDLE_API at::Tensor top_k_layout(const at::Tensor& query, const at::Tensor& key, int64_t block_size, int64_t k,
                                   bool is_causal = false);

/// Returns the bool layout of the blocks in which a bool or float `mask` [..., Sq, Sk] leaves any score visible. Pass
/// the mask to attention too, to hide the rest of those blocks.
HEDDLE_API at::Tensor layout_from_mask(const at::Tensor& mask, int64_t block_size);

}  // namespace heddle
