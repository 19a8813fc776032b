#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>
#include <heddle/modules/batch_layout.h>

namespace heddle {

at::Tensor SequenceSplit::own(const at::Tensor& whole, int64_t axis) const {
  if (parts == 1) return whole;
  const int64_t runs = is_zigzag ? 2 * parts : parts;
  TORCH_CHECK_VALUE(whole.size(axis) % runs == 0, "SequenceSplit: a sequence of ", whole.size(axis),
                    " does not divide into ", runs, " runs");
  const auto run = [&, length = whole.size(axis) / runs](int64_t number) {
    return whole.narrow(axis, number * length, length);
  };
  return is_zigzag ? at::cat({run(index), run(runs - 1 - index)}, axis) : run(index);
}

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
  return positions.defined() ? positions : split.own(whole_positions_of(tokens, device), -1);
}

at::Tensor BatchLayout::whole_positions_of(at::IntArrayRef tokens, at::Device device) const {
  const auto options = at::dtype(at::kLong).device(device);
  std::vector<int64_t> sizes = tokens.vec();
  sizes.back() *= split.parts;
  const at::Tensor& packing = cu_seqlens.defined() ? cu_seqlens : split.cu_seqlens;
  if (!packing.defined()) return at::arange(sizes.back(), options);
  const at::Tensor starts = packing.to(options);
  const at::Tensor numbers = at::arange(c10::multiply_integers(sizes), options);
  const at::Tensor sequences =
      at::bucketize(numbers, starts, /*out_int32=*/false, /*right=*/true).sub_(1).clamp_min_(0);
  // Tokens past the last sequence are padding, and stay at position 0.
  return ((numbers - starts.index_select(0, sequences)) * (numbers < starts[-1])).view(sizes);
}

}  // namespace heddle
