#pragma once

#include <heddle/modules/batch_layout.h>

namespace heddle {

/// Keeps the keys and values of earlier tokens, for every attention module that is given its layouts. Sequences may
/// have different lengths. It has no gradient. A call that is wrong throws c10::ValueError.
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

  /// Returns the layout of the next `tokens` of each sequence, which each module must then be given once. Only the
  /// first `real[b]` of a sequence's are kept, if that is given; the rest is padding, which needs causal modules. A
  /// mask has `capacity` columns. Cross-attention projects its memory at its first call, and keeps that.
  BatchLayout extend(int64_t tokens, const std::vector<int64_t>& real = {});

  /// Forgets each sequence's tokens past these lengths, such as those of a draft that was rejected.
  void truncate(const std::vector<int64_t>& lengths);

  [[nodiscard]] const std::vector<int64_t>& lengths() const { return lengths_; }

 private:
  std::vector<int64_t> lengths_;
  std::shared_ptr<modules::CacheStep> latest_;
};

}  // namespace heddle
