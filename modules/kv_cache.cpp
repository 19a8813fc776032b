#include <heddle/autograd/support/checks.h>
#include <heddle/modules/kv_cache.h>
#include <heddle/modules/support/cache_step.h>

namespace heddle {

KvCache::KvCache(int64_t batch_size, int64_t capacity, at::Device device)
    : latest_(std::make_shared<modules::CacheStep>(capacity, device)) {
  TORCH_CHECK_VALUE(batch_size > 0 && capacity > 0 && std::max(batch_size, capacity) <= INT32_MAX,
                    "KvCache: batch_size and capacity must be in [1, 2^31), but are ", batch_size, " and ", capacity);
  lengths_.resize(batch_size);
}

BatchLayout KvCache::extend(int64_t tokens, const std::vector<int64_t>& real) {
  const autograd::Checks check("KvCache");
  const int64_t longest = std::ranges::max(lengths_);
  check(tokens > 0, "extend needs at least one token, but got ", tokens);
  check(tokens <= latest_->capacity() - longest, "its capacity is ", latest_->capacity(), " tokens, which ", tokens,
        " more after ", longest, " would exceed");
  const std::vector<int64_t> kept = real.empty() ? std::vector(lengths_.size(), tokens) : real;
  check(kept.size() == lengths_.size() && std::ranges::min(kept) >= 0 && std::ranges::max(kept) <= tokens, "it needs ",
        lengths_.size(), " counts of real tokens in [0, ", tokens, "], but got ", at::IntArrayRef(kept));

  latest_ = std::make_shared<modules::CacheStep>(latest_->next(lengths_, tokens, std::ranges::min(kept) < tokens));
  std::ranges::transform(lengths_, kept, lengths_.begin(), std::plus());
  return {.positions = latest_->slots(), .cache = latest_};
}

void KvCache::truncate(const std::vector<int64_t>& lengths) {
  TORCH_CHECK_VALUE(
      std::ranges::equal(lengths, lengths_, [](int64_t kept, int64_t all) { return 0 <= kept && kept <= all; }),
      "KvCache: it cannot truncate the lengths ", at::IntArrayRef(lengths_), " to ", at::IntArrayRef(lengths));
  lengths_ = lengths;
}

}  // namespace heddle
