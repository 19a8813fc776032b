#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <heddle/backends/delta/chunking.h>
#include <heddle/cuda/delta/limits.h>

#include <algorithm>
#include <cmath>

namespace heddle::backends {

Chunking::Chunking(const DeltaRule::Call& call)
    : tokens_(call.value.size(2)),
      size_(std::clamp<int64_t>(tokens_, 1, cuda::delta::kChunk)),
      count_(std::max<int64_t>(cuda::ceil_div(tokens_, size_), 1)) {
  if (!call.cu_seqlens.defined()) return;
  const at::Tensor given = call.cu_seqlens.to(at::kLong);
  is_bad_ = (given[0] != 0) | (given[-1] > tokens_) | (given.diff() < 0).any();
  TORCH_CHECK_VALUE(!given.is_cpu() || !is_bad_.item<bool>(),
                    "gated_delta_rule: cu_seqlens must start with 0, not decrease, and end within the ", tokens_,
                    " tokens");
  const at::Tensor bounds = given.masked_fill(is_bad_, 0);
  const int64_t sequences = bounds.size(0) - 1;
  const auto range = [&](int64_t end) { return at::arange(end, bounds.options()); };
  count_ = (tokens_ / size_) + sequences;
  first_slots_ = bounds.floor_divide(size_) + range(sequences + 1);
  const at::Tensor later_starts = first_slots_.slice(0, 1, sequences);
  owners_ = bounds.new_zeros({count_}).index_fill(0, later_starts, 1).cumsum(0);
  const at::Tensor firsts =
      bounds.index_select(0, owners_) + (range(count_) - first_slots_.index_select(0, owners_)) * size_;
  const at::Tensor tokens = firsts.unsqueeze(1) + range(size_);
  sources_ = at::where(tokens < bounds.index_select(0, owners_ + 1).unsqueeze(1), tokens, tokens_).flatten();
}

at::Tensor Chunking::split(const at::Tensor& heads) const {
  const at::Tensor padded = sources_.defined() ? at::constant_pad_nd(heads, {0, 0, 0, 1}).index_select(2, sources_)
                                               : at::constant_pad_nd(heads, {0, 0, 0, (count_ * size_) - tokens_});
  return padded.unflatten(2, {count_, size_}).movedim(2, 0).contiguous();
}

at::Tensor Chunking::join(const at::Tensor& chunks) const {
  const at::Tensor padded = chunks.movedim(0, 2).flatten(2, 3);
  if (!sources_.defined()) return padded.narrow(2, 0, tokens_);
  const at::Tensor zeros = padded.new_zeros({1, padded.size(1), tokens_ + 1, padded.size(3)});
  return zeros.index_add(2, sources_, padded).narrow(2, 0, tokens_).masked_fill(is_bad_, NAN);
}

Chunking::States Chunking::scan(const at::Tensor& first, bool is_reversed, const Step& step) const {
  const bool is_packed = sources_.defined();
  std::vector<at::Tensor> entering(count_);
  std::vector<at::Tensor> leaving(count_);
  at::Tensor state = first;
  for (int64_t number = 0; number < count_; ++number) {
    const int64_t chunk = is_reversed ? count_ - 1 - number : number;
    if (is_packed) {
      const at::Tensor anew = first.index_select(0, owners_.narrow(0, chunk, 1));
      state =
          number == 0 ? anew : at::where(owners_[chunk] == owners_[is_reversed ? chunk + 1 : chunk - 1], state, anew);
    }
    entering[chunk] = state;
    leaving[chunk] = state = step(chunk, state);
  }
  if (is_packed) {
    state = at::stack(leaving).squeeze(1).index_select(
        0, is_reversed ? first_slots_.slice(0, 0, -1) : first_slots_.slice(0, 1) - 1);
  }
  return {at::stack(entering), state};
}

}  // namespace heddle::backends
