#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <heddle/autograd/attention.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/core/support/tensors.h>
#include <heddle/modules/support/cache_step.h>

namespace heddle::modules {
namespace {

void require_no_gradient(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  TORCH_CHECK_VALUE(!query.requires_grad() && !key.requires_grad() && !value.requires_grad(),
                    "KvCache: it has no gradient; run the model under torch::NoGradGuard");
}

}  // namespace

CacheStep CacheStep::next(const std::vector<int64_t>& lengths, int64_t tokens, bool is_padded) const {
  CacheStep step = *this;
  const at::Tensor before = at::tensor(lengths).to(device_, /*non_blocking=*/true);
  ++step.number_;
  step.is_padded_ = is_padded;
  step.slots_ = before.unsqueeze(1) + at::arange(tokens, before.options());
  step.key_lengths_ = (before + tokens).to(at::kInt);
  return step;
}

at::Tensor CacheStep::mask_of(const at::Tensor& layout, int64_t block_size) const {
  const at::Tensor blocks = with_rank(layout, 4).expand({slots_.size(0), -1, -1, -1});
  const at::Tensor rows = slots_.floor_divide(block_size).unsqueeze(1).unsqueeze(3);
  return blocks.gather(2, rows.expand({-1, blocks.size(1), -1, blocks.size(3)}))
      .repeat_interleave(block_size, 3)
      .slice(3, 0, capacity_);
}

at::Tensor CacheStep::attend(const void* layer, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                             const at::Tensor& mask, const SharedOptions& options) const {
  const autograd::Checks check("KvCache");
  require_no_gradient(query, key, value);
  check(key.size(0) == slots_.size(0) && key.size(2) == slots_.size(1), "it was extended by [B, S] = ", slots_.sizes(),
        ", but the input has [", key.size(0), ", ", key.size(2), "] tokens");
  check.same_device("the input", key, "the cache", slots_);
  check(!options.key_lengths.defined(), "it has the lengths itself, so the layout takes no key_lengths");
  check(!is_padded_ || options.is_causal, "only a causal module hides the padding of the new tokens");
  Layer& own = (*layers_)[layer];
  check(own.steps == number_ - 1, "a module must be given each of its layouts once, in their order");
  if (own.steps == 0) {
    own.keys = key.new_empty({key.size(0), key.size(1), capacity_, key.size(3)});
    own.values = empty_contiguous(own.keys);
  }
  check.same_kind("the new keys", key, "the cache", own.keys);
  const at::Tensor places = slots_.unsqueeze(1).unsqueeze(3).expand_as(key);
  own.keys.scatter_(2, places, key);
  own.values.scatter_(2, places, value);
  const auto all = AttentionOptions().shared(options).enable_gqa(true).bottom_right(true).key_lengths(key_lengths_);
  at::Tensor output = attention(query, own.keys, own.values, mask, all);
  ++own.steps;
  return output;
}

at::Tensor CacheStep::attend_to_memory(const void* layer, const at::Tensor& query, const at::Tensor& key,
                                       const at::Tensor& value, const at::Tensor& mask,
                                       const SharedOptions& options) const {
  require_no_gradient(query, key, value);
  const Layer& own = layers_->try_emplace(layer, Layer{key, value}).first->second;
  return attention(query, own.keys, own.values, mask, AttentionOptions().shared(options).enable_gqa(true));
}

}  // namespace heddle::modules
