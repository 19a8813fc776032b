#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/prepass.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/core/attention/blocks.h>

namespace heddle {
namespace autograd {
namespace {

void check_block_size(const Checks& check, int64_t block_size) {
  check(is_block_size(block_size), "block_size must be ", kBlockSizes, ", but is ", block_size);
}

void add_layout(const Checks& check, const at::Tensor& layout, int64_t block_size, CheckedCall& checked) {
  AttentionCall& call = checked.call;
  check_block_size(check, block_size);
  check.defined("layout", layout);
  check.same_device("layout", layout, "query", call.query);
  check(c10::isIntegralType(layout.scalar_type(), /*includeBool=*/true), "layout must be bool or integer, but is ",
        layout.scalar_type());

  std::vector<c10::SymInt> sizes = checked.leading_sizes;
  if (sizes.size() < 2) sizes.insert(sizes.begin(), 2 - sizes.size(), 1);
  const std::vector<c10::SymInt> batch_sizes(sizes.begin(), sizes.end() - 1);
  for (const at::Tensor& tensor : {call.query, call.key}) sizes.push_back(count_blocks(tensor.sym_size(2), block_size));
  bool fits = layout.dim() >= 2 && layout.dim() <= std::ssize(sizes);
  for (int64_t axis = -1; fits && axis >= -layout.dim(); --axis) {
    fits = layout.sym_size(axis) == sizes.end()[axis] || (axis < -2 && layout.sym_size(axis) == 1);
  }
  check(fits, "layout must be [B, H, Sq / block_size, Sk / block_size] = ", c10::SymIntArrayRef(sizes),
        ", where B and H may be 1 or left out, but is ", layout.sym_sizes());

  call.block_size = block_size;
  call.layout = four_axis_layout(layout.to(at::kBool), batch_sizes);
  call.block_lists = prepass_result_of(layout, call.layout, block_size);
}

}  // namespace
}  // namespace autograd

at::Tensor block_sparse_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                  const at::Tensor& layout, int64_t block_size, const std::optional<at::Tensor>& mask,
                                  const BlockSparseAttentionFuncOptions& options) {
  const autograd::Checks check("block_sparse_attention");
  autograd::CheckedCall checked =
      autograd::check_and_cast(check, query, key, value, mask, options.shared(), /*enable_gqa=*/true);
  autograd::add_layout(check, layout, block_size, checked);
  return checked.restore(autograd::run_attention(check, checked.call).output);
}

at::Tensor layout_from_mask(const at::Tensor& mask, int64_t block_size) {
  const autograd::Checks check("layout_from_mask");
  autograd::check_block_size(check, block_size);
  check.defined("mask", mask);
  check.mask_type(mask);
  check(mask.dim() >= 2, "mask must be [..., Sq, Sk], but is ", mask.sym_sizes());
  return blocks_with_any(backends::hidden_by(mask).logical_not_(), block_size);
}

}  // namespace heddle
