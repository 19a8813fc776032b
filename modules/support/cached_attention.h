#pragma once

// How an attention module uses a KvCache. A `layer` is the module's address.

#include <heddle/modules/block_sparse_attention.h>
#include <heddle/modules/kv_cache.h>

namespace heddle::modules {

/// Returns a block layout's rows for the new tokens, as a mask [B, H or 1, S, capacity].
at::Tensor mask_of_new_tokens(const CacheExtension& cache, const at::Tensor& layout, int64_t block_size);

/// Adds the new keys and values to the layer's, and attends to all of them. If there is a `chooser`, its pattern
/// depends on the input, and the blocks that it chooses take the place of `mask`.
at::Tensor attend_to_cache(const CacheExtension& cache, const void* layer, BlockSparseAttentionImpl* chooser,
                           const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const at::Tensor& mask, const SharedOptions& options);

/// Attends to the keys and values of a `layer` that has added its new ones already.
at::Tensor attend_to_cached_keys(const CacheExtension& cache, const void* layer, BlockSparseAttentionImpl* chooser,
                                 const at::Tensor& query, const at::Tensor& mask, const SharedOptions& options);

bool has_cached_memory(const CacheExtension& cache, const void* layer);

/// Attends to the keys and values that the layer gave at its first call.
at::Tensor attend_to_cached_memory(const CacheExtension& cache, const void* layer, const at::Tensor& query,
                                   const at::Tensor& key, const at::Tensor& value, const at::Tensor& mask,
                                   const SharedOptions& options);

}  // namespace heddle::modules
