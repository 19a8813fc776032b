#include <heddle/autograd/attention.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/backends/cache/append.h>
#include <heddle/core/attention/blocks.h>
#include <heddle/core/support/tensors.h>
#include <heddle/modules/support/cached_attention.h>

#include <algorithm>

namespace heddle::modules {
namespace {

struct KeysAndValues : CacheEntry {
  [[nodiscard]] bool can_truncate() const override { return true; }

  at::Tensor keys;  ///< [B, Hkv, capacity, D], or the memory's [B, Hkv, Sk, D]
  at::Tensor values;
};

/// What a causal top_k needs of earlier queries.
struct FirstQueries : CacheEntry {
  [[nodiscard]] bool can_truncate() const override { return true; }

  at::Tensor queries;  ///< [B, H, rows + 1, D]: the first query of each row of blocks. The last place takes all others.
};

at::Tensor mask_of_chosen_blocks(const CacheExtension& cache, BlockSparseAttentionImpl& chooser,
                                 const at::Tensor& query, const at::Tensor& keys) {
  const int64_t size = chooser.options.block_size();
  const int64_t rows = count_blocks(cache.capacity, size);
  return cache.extend<FirstQueries>(&chooser, [&](FirstQueries& own) {
    if (own.extensions == 0) own.queries = query.new_zeros({query.size(0), query.size(1), rows + 1, query.size(3)});
    const at::Tensor places = cache.slots.floor_divide(size).masked_fill_(cache.slots.remainder(size).ne(0), rows);
    own.queries.scatter_(2, places.unsqueeze(1).unsqueeze(3).expand_as(query), query);
    const at::Tensor spread = own.queries.repeat_interleave(size, 2).slice(2, 0, cache.capacity);
    return mask_of_new_tokens(cache, chooser.layout_for(spread, keys, {}, {.is_causal = true}), size);
  });
}

void require_no_gradient(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  TORCH_CHECK_VALUE(!query.requires_grad() && !key.requires_grad() && !value.requires_grad(),
                    "KvCache: it has no gradient; run the model under torch::NoGradGuard");
}

void check_cached_options(const CacheExtension& cache, const SharedOptions& options) {
  const autograd::Checks check("KvCache");
  check(!options.key_lengths.defined(), "it has the lengths itself, so the layout takes no key_lengths");
  check(std::ranges::min(cache.real) == cache.slots.size(1) || options.is_causal,
        "only a causal module hides the padding of the new tokens");
}

}  // namespace

at::Tensor mask_of_new_tokens(const CacheExtension& cache, const at::Tensor& layout, int64_t block_size) {
  const autograd::Checks check("KvCache");
  autograd::check_block_size(check, block_size);
  check.same_device("layout", layout, "the cache", cache.slots);
  const int64_t count = count_blocks(cache.capacity, block_size);
  check(!layout.is_floating_point() && layout.dim() >= 2 && layout.dim() <= 4 && layout.size(-2) == count &&
            layout.size(-1) == count,
        "a block layout must be bool or integer [..., ", count, ", ", count, "] to cover the capacity, but is ",
        layout.scalar_type(), ' ', layout.sizes());
  const at::Tensor blocks = with_rank(layout.to(at::kBool), 4).expand({cache.slots.size(0), -1, -1, -1});
  const at::Tensor rows = cache.slots.floor_divide(block_size).unsqueeze(1).unsqueeze(3);
  return blocks.gather(2, rows.expand({-1, blocks.size(1), -1, blocks.size(3)}))
      .repeat_interleave(block_size, 3)
      .slice(3, 0, cache.capacity);
}

at::Tensor attend_to_cache(const CacheExtension& cache, const void* layer, BlockSparseAttentionImpl* chooser,
                           const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const at::Tensor& mask, const SharedOptions& options) {
  const autograd::Checks check("KvCache");
  const at::Tensor& slots = cache.slots;
  require_no_gradient(query, key, value);
  check(key.size(0) == slots.size(0) && key.size(2) == slots.size(1), "it was extended by [B, S] = ", slots.sizes(),
        ", but the input has [", key.size(0), ", ", key.size(2), "] tokens");
  check.same_device("the input", key, "the cache", slots);
  check_cached_options(cache, options);
  return cache.extend<KeysAndValues>(layer, [&](KeysAndValues& own) {
    if (own.extensions == 0) {
      own.keys = key.new_empty({key.size(0), key.size(1), cache.capacity, key.size(3)});
      own.values = empty_contiguous(own.keys);
    }
    check.same_kind("the new keys", key, "the cache", own.keys);
    check.same_kind("the new values", value, "the cache", own.values);
    check(key.size(1) == own.keys.size(1) && key.size(3) == own.keys.size(3) && value.sizes() == key.sizes(),
          "a module's keys and values must have the heads of its first call");
    backends::append_to_cache({key, value}, slots, {own.keys, own.values});
    return attend_to_cached_keys(cache, layer, chooser, query, mask, options);
  });
}

at::Tensor attend_to_cached_keys(const CacheExtension& cache, const void* layer, BlockSparseAttentionImpl* chooser,
                                 const at::Tensor& query, const at::Tensor& mask, const SharedOptions& options) {
  const auto& entry = cache.entry<KeysAndValues>(layer);
  TORCH_CHECK_VALUE(entry.keys.defined(), "KvCache: the module that `keys_from` names has not been given this cache");
  require_no_gradient(query, entry.keys, entry.values);
  check_cached_options(cache, options);
  const at::Tensor shown = chooser != nullptr ? mask_of_chosen_blocks(cache, *chooser, query, entry.keys) : mask;
  return attention(
      query, entry.keys, entry.values, shown,
      AttentionOptions().shared(options).enable_gqa(true).bottom_right(true).key_lengths(cache.key_lengths));
}

bool has_cached_memory(const CacheExtension& cache, const void* layer) {
  return cache.entry<KeysAndValues>(layer).keys.defined();
}

at::Tensor attend_to_cached_memory(const CacheExtension& cache, const void* layer, const at::Tensor& query,
                                   const at::Tensor& key, const at::Tensor& value, const at::Tensor& mask,
                                   const SharedOptions& options) {
  require_no_gradient(query, key, value);
  auto& own = cache.entry<KeysAndValues>(layer);
  if (!own.keys.defined()) std::tie(own.keys, own.values) = std::tie(key, value);
  return attention(query, own.keys, own.values, mask, AttentionOptions().shared(options).enable_gqa(true));
}

}  // namespace heddle::modules
