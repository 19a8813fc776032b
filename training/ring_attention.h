#pragma once

// Attention over a sequence that is split across any number of ranks, whatever the heads. Keys and values go round the
// ring while the kernels run. The sequence is cut into twice as many equal runs as there are ranks. Rank r holds the
// r-th from the start and the r-th from the end, so that causal work is even.

#include <heddle/autograd/attention.h>
#include <heddle/core/api.h>
#include <heddle/modules/batch_layout.h>
#include <heddle/training/ranks.h>

namespace heddle {

/// Returns this rank's rows of self-attention. `query` is [B, H, S / ranks, D], and `key` and `value` are
/// [B, Hkv, S / ranks, .], each cut as `ring_over(ranks).own` does. With `lengths`, B is 1, and the whole sequence
/// holds packed ones of those lengths.
///
/// The options are those of the whole call, on every rank. Dropout has the bits that rank 0's generator would give the
/// unsplit call. The sinks' gradient covers this rank's rows, so it is to be summed over the ranks as any parameter's
/// is. There is no second derivative. A call that is wrong throws c10::ValueError.
HEDDLE_API at::Tensor ring_attention(const Ranks& ranks, const at::Tensor& query, const at::Tensor& key,
                                     const at::Tensor& value, const AttentionOptions& options = {},
                                     const std::vector<int64_t>& lengths = {});

/// Returns the BatchLayout's `split` with which the fused modules run `ring_attention`.
HEDDLE_API SequenceSplit ring_over(const Ranks& ranks, const std::vector<int64_t>& lengths = {});

}  // namespace heddle
