#include <ATen/ops/empty.h>
#include <heddle/backends/attention/flash/expression_kernels.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/geometry.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/core/attention/blocks.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::backends::flash {

using cuda::attention::kMaskTile;

bool runs_on(at::Device device) { return device.is_cuda() && lack_of_kernels(device).empty(); }

Refusal limits(Instructions instructions, const AttentionCall& call) {
  const at::Tensor& query = call.query;
  if (!query.is_cuda()) return c10::str("it needs CUDA tensors, and these are on ", query.device());
  if (std::string lack = lack_of_kernels(query.device()); !lack.empty()) {
    TORCH_WARN_ONCE("heddle: attention cannot use its fused kernels: ", lack);
    return lack;
  }
  if (Refusal refusal = refuse_families(instructions, call)) return refusal;
  if (Refusal refusal = refuse_expressions(call)) return refusal;
  return refuse_huge_counts(call);
}

at::Tensor empty_mask_summary(const at::Tensor& mask) {
  constexpr int64_t kWords = sizeof(cuda::attention::MaskTile) / sizeof(int64_t);
  const auto tiles = [&](int axis) { return (mask.sym_size(axis) + (kMaskTile - 1)) / kMaskTile; };
  // An axis of tiles could have the size 1, for which torch.compile would make a graph of its own.
  return at::empty_symint({mask.sym_size(0), mask.sym_size(1), tiles(2) * tiles(3) * kWords},
                          mask.options().dtype(at::kLong));
}

at::Tensor summarize_keep(const AttentionCall& call) {
  if constexpr (kWithCuda) return summarize_keep_cuda(call);
  return {};
}

at::Tensor empty_block_lists(const at::Tensor& layout, int64_t block_size) {
  // Computes BlockLists::words_per_head on symbolic sizes.
  const auto words = [&](int held, int streamed) {
    const auto shape = [&](int blocks) {
      return cuda::attention::BlockLists::shaped(1, blocks, static_cast<int>(block_size));
    };
    const int header = shape(0).list_words;
    return count_blocks(layout.sym_size(held) * block_size, cuda::attention::kListSpan) *
           (header + (layout.sym_size(streamed) * (shape(1).list_words - header)));
  };
  return at::empty_symint({layout.sym_size(0), layout.sym_size(1), words(2, 3) + words(3, 2)},
                          layout.options().dtype(at::kInt));
}

}  // namespace heddle::backends::flash
