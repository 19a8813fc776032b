#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>
#include <heddle/modules/batch_layout.h>

namespace heddle {

BatchLayout BatchLayout::packed(const std::vector<int64_t>& lengths, at::Device device) {
  BatchLayout batch{.max_seqlen = 1};
  std::vector<int32_t> starts{0};
  for (const int64_t length : lengths) {
    TORCH_CHECK_VALUE(length >= 0 && length <= INT32_MAX - starts.back(),
                      "BatchLayout::packed: lengths must not be negative, nor add up to 2^31, but one is ", length);
    starts.push_back(starts.back() + static_cast<int32_t>(length));
    batch.max_seqlen = std::max(batch.max_seqlen, length);
  }
  batch.cu_seqlens = at::tensor(starts).to(device, /*non_blocking=*/true);
  return batch;
}

at::Tensor BatchLayout::positions_of(at::IntArrayRef tokens, at::Device device) const {
  if (positions.defined()) return positions;
  const auto options = at::dtype(at::kLong).device(device);
  if (!cu_seqlens.defined()) return at::arange(split.index * tokens.back(), (split.index + 1) * tokens.back(), options);
  const at::Tensor starts = cu_seqlens.to(options);
  const at::Tensor numbers = at::arange(c10::multiply_integers(tokens), options);
  const at::Tensor sequences =
      at::bucketize(numbers, starts, /*out_int32=*/false, /*right=*/true).sub_(1).clamp_min_(0);
  // Tokens past the last sequence are padding, and stay at position 0.
  return ((numbers - starts.index_select(0, sequences)) * (numbers < starts[-1])).view(tokens);
}

}  // namespace heddle
