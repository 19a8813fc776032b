#pragma once

#include <heddle/modules/batch_layout.h>

namespace heddle {

/// The base class of what a layer stores in a KvCache: attention's keys and values, or a recurrent layer's state.
struct HEDDLE_API CacheEntry {
  virtual ~CacheEntry() = default;

  /// Whether the entry stores each token separately, so that `KvCache::truncate` can remove the latest ones.
  [[nodiscard]] virtual bool can_truncate() const { return false; }

  int64_t extensions = 0;  ///< how many of the cache's extensions the layer has been given
};

/// One extension of a KvCache by new tokens, as the layers see it in `BatchLayout::cache`.
class HEDDLE_API CacheExtension {
 public:
  /// Returns a layer's entry, which the first call makes. `layer` is the module's address.
  template <typename Entry>
  [[nodiscard]] Entry& entry(const void* layer) const {
    std::unique_ptr<CacheEntry>& held = place_of(layer);
    if (!held) held = std::make_unique<Entry>();
    return dynamic_cast<Entry&>(*held);
  }

  /// Returns `add_tokens(entry)` for the layer's own entry. Throws c10::ValueError unless the layer has been given each
  /// earlier extension, and not yet this one.
  template <typename Entry, typename AddTokens>
  [[nodiscard]] at::Tensor extend(const void* layer, AddTokens add_tokens) const {
    auto& own = entry<Entry>(layer);
    TORCH_CHECK_VALUE(is_repeated_ || own.extensions == number_ - 1,
                      "KvCache: a module must be given each of its layouts once, in their order");
    at::Tensor result = add_tokens(own);
    ++own.extensions;
    return result;
  }

  int64_t capacity = 0;       ///< the most tokens that a sequence may have
  at::Tensor slots;           ///< int64 [B, S]: the position of each new token
  at::Tensor key_lengths;     ///< int32 [B]: each sequence's length, with the new tokens and their padding
  std::vector<int64_t> real;  ///< [B]: how many of each sequence's new tokens are not padding

 private:
  friend class KvCache;

  struct Layer {
    const void* address;
    std::unique_ptr<CacheEntry> entry;
  };

  [[nodiscard]] std::unique_ptr<CacheEntry>& place_of(const void* layer) const;

  std::shared_ptr<std::vector<Layer>> layers_ = std::make_shared<std::vector<Layer>>();  ///< shared by all extensions
  int64_t number_ = 0;
  bool is_repeated_ = false;  ///< whether the caller counts the tokens, since a CUDA graph may repeat the extension
};

/// The KV cache of a whole model. It stores the keys and values, or the recurrent state, of every module that is called
/// with a BatchLayout from `extend`. Sequences may have different lengths. It has no gradient. A call that is wrong
/// throws c10::ValueError.
///
///   heddle::KvCache cache(/*batch_size=*/2, /*capacity=*/512, device);
///   model(prompts, cache.extend(prompts.size(1), {7, 12}));  // The first prompt is padded on the right.
///   model(next_tokens, cache.extend(1));
class HEDDLE_API KvCache {
 public:
  /// Each module's memory for `capacity` tokens of each sequence is allocated at its first call.
  KvCache(int64_t batch_size, int64_t capacity, at::Device device = at::kCPU);
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;
  ~KvCache() = default;

  /// Returns the BatchLayout for the next `tokens` of each sequence. Call each module exactly once with it. With
  /// `real`, sequence b has only `real[b]` new tokens, followed by padding, and the modules must be causal. An
  /// attention mask must have `capacity` columns. Cross-attention projects its memory at its first call, and stores the
  /// result.
  BatchLayout extend(int64_t tokens, const std::vector<int64_t>& real = {});

  /// Returns the layout of one more token of each sequence, at `positions`: int64 [B, 1] on the device, and each below
  /// the capacity. It reads nothing on the host, so a CUDA graph can replay it. From then on only the caller knows the
  /// lengths, so `extend` and `truncate` throw.
  BatchLayout extend_at(const at::Tensor& positions);

  /// Removes each sequence's tokens past these lengths, such as those of a draft that was rejected.
  void truncate(const std::vector<int64_t>& lengths);

  [[nodiscard]] const std::vector<int64_t>& lengths() const { return lengths_; }

 private:
  at::Device device_;
  std::vector<int64_t> lengths_;
  CacheExtension latest_;
};

}  // namespace heddle
