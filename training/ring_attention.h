#pragma once

// Ring attention over a sequence that is split across ranks, whose number need not divide the number of heads. Keys and
// values pass around the ring while the kernels run. The sequence is cut into twice as many equal spans as there are
// ranks. Rank r holds the r-th from the start and the r-th from the end, which balances causal attention.

#include <heddle/autograd/attention.h>
#include <heddle/core/api.h>
#include <heddle/modules/batch_layout.h>
#include <heddle/training/ranks.h>

namespace heddle {

/// Returns this rank's rows of self-attention. `query` is [B, H, S / ranks, D], and `key` and `value` are
/// [B, Hkv, S / ranks, .], each cut as `ring_over(ranks).own` does. With `lengths`, B is 1, and the whole sequence
/// consists of packed sequences with those lengths.
///
/// Every rank passes the options for the whole sequence. The dropout mask is the one that rank 0 would draw for the
/// unsplit call. The sinks' gradient covers only this rank's rows, so reduce it over the ranks as you do any
/// parameter's. There is no second derivative. A call that is wrong throws c10::ValueError.
HEDDLE_API at::Tensor ring_attention(const Ranks& ranks, const at::Tensor& query, const at::Tensor& key,
                                     const at::Tensor& value, const AttentionOptions& options = {},
                                     const std::vector<int64_t>& lengths = {});

/// Returns the BatchLayout's `split` with which the fused modules run `ring_attention`.
HEDDLE_API SequenceSplit ring_over(const Ranks& ranks, const std::vector<int64_t>& lengths = {});

}  // namespace heddle
