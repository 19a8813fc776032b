#pragma once

// Chooses a block layout from Q and K in three steps: the mean of each block, a GEMM of the means, and each row's k
// highest scores. On a GPU, no step makes the host wait.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace heddle::backends::top_k {

/// Allocates the bool layout [B, H, query blocks, key blocks]. It reads sizes as symbols.
at::Tensor empty_layout(const at::Tensor& query, const at::Tensor& key, int64_t block_size);

/// `query` is [B, H, Sq, D] and `key` is [B, Hkv, Sk, D]. `real_keys` is bool [B, Sk], false for padding, which counts
/// in no mean. With as many queries as keys, the queries at those positions are padding too, unless
/// `is_cross_attention`.
at::Tensor choose(const at::Tensor& query, const at::Tensor& key, const std::optional<at::Tensor>& real_keys,
                  int64_t block_size, int64_t k, bool is_causal, bool is_cross_attention);

/// Returns [B, H, blocks, D] in float32. `counted` is bool [B, S], and optional.
at::Tensor block_means_cuda(const at::Tensor& tokens, const at::Tensor& counted, int64_t block_size);

/// Returns the layout for contiguous float32 scores [B, H, rows, columns].
at::Tensor keep_highest_cuda(const at::Tensor& scores, int64_t k, bool is_causal);

}  // namespace heddle::backends::top_k
