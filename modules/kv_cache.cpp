#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/modules/kv_cache.h>

#include <algorithm>

namespace heddle {

std::unique_ptr<CacheEntry>& CacheExtension::place_of(const void* layer) const {
  const auto found = std::ranges::find(*layers_, layer, &Layer::address);
  return found != layers_->end() ? found->entry : layers_->emplace_back(Layer{layer, nullptr}).entry;
}

KvCache::KvCache(int64_t batch_size, int64_t capacity, at::Device device) : device_(device) {
  TORCH_CHECK_VALUE(batch_size > 0 && capacity > 0 && std::max(batch_size, capacity) <= INT32_MAX,
                    "KvCache: batch_size and capacity must be in [1, 2^31), but are ", batch_size, " and ", capacity);
  lengths_.resize(batch_size);
  latest_.capacity = capacity;
}

BatchLayout KvCache::extend(int64_t tokens, const std::vector<int64_t>& real) {
  const autograd::Checks check("KvCache");
  check(!latest_.is_repeated_, "after extend_at, it no longer knows the lengths to extend");
  const int64_t longest = std::ranges::max(lengths_);
  check(tokens > 0, "extend needs at least one token, but got ", tokens);
  check(tokens <= latest_.capacity - longest, "its capacity is ", latest_.capacity, " tokens, which ", tokens,
        " more after ", longest, " would exceed");
  const std::vector<int64_t> added = real.empty() ? std::vector(lengths_.size(), tokens) : real;
  check(added.size() == lengths_.size() && std::ranges::min(added) >= 0 && std::ranges::max(added) <= tokens,
        "it needs ", lengths_.size(), " counts of real tokens in [0, ", tokens, "], but got ", at::IntArrayRef(added));

  const at::Tensor before = at::tensor(lengths_).to(device_, /*non_blocking=*/true);
  latest_.slots = before.unsqueeze(1) + at::arange(tokens, before.options());
  latest_.key_lengths = (before + tokens).to(at::kInt);
  latest_.real = added;
  ++latest_.number_;
  std::ranges::transform(lengths_, added, lengths_.begin(), std::plus());
  return {.positions = latest_.slots, .cache = std::make_shared<CacheExtension>(latest_)};
}

BatchLayout KvCache::extend_at(const at::Tensor& positions) {
  const autograd::Checks check("KvCache");
  check.defined("positions", positions);
  check(positions.scalar_type() == at::kLong && positions.sizes() == at::IntArrayRef{std::ssize(lengths_), 1},
        "positions must be int64 [", lengths_.size(), ", 1], but are ", positions.scalar_type(), " ",
        positions.sizes());
  latest_.slots = positions;
  latest_.key_lengths = (positions.squeeze(1) + 1).to(at::kInt);
  latest_.real.assign(lengths_.size(), 1);
  latest_.is_repeated_ = true;
  return {.positions = positions, .cache = std::make_shared<CacheExtension>(latest_)};
}

void KvCache::truncate(const std::vector<int64_t>& lengths) {
  const autograd::Checks check("KvCache");
  check(!latest_.is_repeated_, "after extend_at, it no longer knows the lengths to truncate");
  check(std::ranges::equal(lengths, lengths_, [](int64_t left, int64_t all) { return 0 <= left && left <= all; }),
        "it cannot truncate the lengths ", at::IntArrayRef(lengths_), " to ", at::IntArrayRef(lengths));
  for (const CacheExtension::Layer& layer : *latest_.layers_) {
    check(lengths == lengths_ || !layer.entry || layer.entry->can_truncate(),
          "it cannot truncate, since a layer's state sums up all its tokens");
  }
  lengths_ = lengths;
}

}  // namespace heddle
