#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/mask.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/core/support/tensors.h>

#include <algorithm>

namespace heddle {

at::Tensor padding_mask(const at::Tensor& attention_mask) {
  const autograd::Checks check("padding_mask");
  check.defined("attention_mask", attention_mask);
  check(attention_mask.dim() == 2, "attention_mask must be [B, S], but is ", attention_mask.sym_sizes());
  const at::Tensor mask = attention_mask.unsqueeze(1).unsqueeze(1);
  if (!mask.is_signed()) return mask.ne(0);
  // An additive mask has 0 for real tokens, and no positive entry. Without any padding, only its type tells it.
  const at::Tensor is_positive = mask > 0;
  at::Tensor is_additive = ~is_positive.any();
  if (!mask.is_floating_point()) is_additive = is_additive & mask.any();
  return at::where(is_additive, mask == 0, is_positive);
}

PreparedMask::PreparedMask(const at::Tensor& mask) {
  const autograd::Checks check("PreparedMask");
  check.defined("mask", mask);
  check.mask_type(mask);
  tensor_ = autograd::with_prepass_result(mask);
}

namespace autograd {

at::Tensor four_axis_mask(const at::Tensor& mask, c10::SymIntArrayRef batch_sizes) {
  at::Tensor cut = with_rank(mask, static_cast<int64_t>(batch_sizes.size()) + 3);
  for (int64_t axis = 0; axis < cut.dim() && !mask.requires_grad(); ++axis) {
    if (cut.sym_stride(axis) == 0 && cut.sym_size(axis) > 1) cut = cut.narrow(axis, 0, 1);
  }
  if (cut.dim() == 4) return cut;
  std::vector<c10::SymInt> sizes = cut.sym_sizes().vec();
  if (std::any_of(sizes.begin(), sizes.end() - 3, [](const c10::SymInt& size) { return size != 1; })) {
    std::ranges::copy(batch_sizes, sizes.begin());
  }
  return cut.expand_symint(sizes).flatten(0, -4);
}

at::Tensor four_axis_layout(const at::Tensor& layout, c10::SymIntArrayRef batch_sizes) {
  return four_axis_mask(layout, batch_sizes).expand_symint({-1, -1, layout.sym_size(-2), layout.sym_size(-1)});
}

at::Tensor dropout_mask_or_ones(const at::Tensor& drawn_mask, const at::Tensor& probabilities) {
  return drawn_mask.defined() ? drawn_mask : probabilities.new_ones({}, at::kBool).expand_as(probabilities);
}

}  // namespace autograd
}  // namespace heddle
