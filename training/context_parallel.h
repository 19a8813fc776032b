#pragma once

// Attention over a sequence that is split across ranks. Rank n holds the n-th of equal spans of the queries, and of the
// keys and values. An all-to-all gives each rank the whole sequence for some of the heads, and another brings the
// output back.

#include <heddle/autograd/attention.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/core/api.h>
#include <heddle/modules/batch_layout.h>
#include <heddle/training/ranks.h>

namespace heddle {

/// Returns this rank's rows of `attention`. `query` is [B, H, Sq / ranks, D], with H a multiple of the ranks; `key` and
/// `value` are [B, Hkv, Sk / ranks, .].
///
/// Every rank passes the `mask` and the options for the whole sequence. The gradients of the mask and of the sinks
/// cover only this rank's heads, so reduce them over the ranks as you do any parameter's. Dropout draws from each
/// rank's own generator.
HEDDLE_API at::Tensor context_parallel_attention(const Ranks& ranks, const at::Tensor& query, const at::Tensor& key,
                                                 const at::Tensor& value, const std::optional<at::Tensor>& mask = {},
                                                 const AttentionOptions& options = {});

/// Returns this rank's rows of `block_sparse_attention`, given the whole call's layout.
HEDDLE_API at::Tensor context_parallel_block_sparse_attention(const Ranks& ranks, const at::Tensor& query,
                                                              const at::Tensor& key, const at::Tensor& value,
                                                              const at::Tensor& layout, int64_t block_size,
                                                              const std::optional<at::Tensor>& mask = {},
                                                              const BlockSparseAttentionFuncOptions& options = {});

/// Returns the BatchLayout's `split` with which the fused modules run `context_parallel_attention` or its block-sparse
/// form.
HEDDLE_API SequenceSplit split_over(const Ranks& ranks);

}  // namespace heddle
