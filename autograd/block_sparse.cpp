#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/block_choice.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/block_sparse.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/core/attention/blocks.h>

namespace heddle {

at::Tensor block_sparse_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                                  const at::Tensor& layout, int64_t block_size, const std::optional<at::Tensor>& mask,
                                  const BlockSparseAttentionFuncOptions& options) {
  const autograd::Checks check("block_sparse_attention");
  autograd::CheckedCall checked =
      autograd::check_and_cast(check, query, key, value, mask, options.shared(), /*enable_gqa=*/true);
  autograd::add_layout(check, layout, block_size, checked);
  return checked.restore(autograd::run_attention(check, checked.call).output);
}

at::Tensor top_k_layout(const at::Tensor& query, const at::Tensor& key, int64_t block_size, int64_t k, bool is_causal) {
  return choose_blocks(autograd::Checks("top_k_layout"), query, key, {block_size, k, is_causal});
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
