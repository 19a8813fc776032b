#include <ATen/ops/empty.h>
#include <heddle/backends/flash.h>
#include <heddle/backends/kernels.h>
#include <heddle/cuda/attention/params.h>

namespace heddle::backends::flash {

using cuda::attention::kMaskTile;

bool runs_on(at::Device device) { return device.is_cuda() && lack_of_kernels(device).empty(); }

Mainloop best_mainloop(const AttentionCall& call) {
  return c10::elementSize(call.query.scalar_type()) == 2 && runs_hopper_kernels(call.query.device()) ? Mainloop::kHopper
                                                                                                     : Mainloop::kSm80;
}

Refusal refusal(Mainloop mainloop, const AttentionCall& call) {
  const at::Tensor& query = call.query;
  if (!query.is_cuda()) return c10::str("it needs CUDA tensors, and these are on ", query.device());
  if (const std::string lack = lack_of_kernels(query.device()); !lack.empty()) {
    TORCH_WARN_ONCE("heddle: attention cannot use its fused kernels: ", lack);
    return lack;
  }
  if (query.scalar_type() == at::kDouble) return "it needs float16, bfloat16 or float32, and the inputs are float64";
  const c10::SymInt head_dim = query.sym_size(3).max(call.value.sym_size(3));
  if (head_dim > cuda::attention::kMaxHeadDim) {
    return c10::str("it takes head sizes up to ", cuda::attention::kMaxHeadDim, ", and this one is ", head_dim);
  }
  if (head_dim > cuda::attention::kMaxNarrowHeadDim && (mainloop != Mainloop::kHopper || call.layout.defined())) {
    return c10::str("it needs Hopper's kernels, a 16-bit type and no layout at head sizes above ",
                    cuda::attention::kMaxNarrowHeadDim, ", and this one is ", head_dim);
  }
  // The kernels count positions and tiles in 32 bits; only addresses have 64.
  const c10::SymInt rows = query.sym_size(2).max(call.key.sym_size(2));
  const c10::SymInt sequences = call.is_packed() ? call.query_starts.sym_numel() : query.sym_size(0);
  const c10::SymInt longest = call.is_packed() ? std::max(call.max_query_length, call.max_key_length) : rows;
  const c10::SymInt padded_rows = sequences * (longest + cuda::attention::kQueryPadding);
  constexpr int64_t kMaxCount = 1 << 30;
  if (rows >= cuda::attention::kMaxLength || padded_rows >= kMaxCount ||
      padded_rows / kMaskTile * query.sym_size(1) >= kMaxCount) {
    return "it takes lengths below 2^28, and fewer than 2^30 rows to a head and tiles in all";
  }
  return std::nullopt;
}

at::Tensor empty_mask_summary(const at::Tensor& mask) {
  constexpr int64_t kWords = sizeof(cuda::attention::MaskTile) / sizeof(int64_t);
  const auto tiles = [&](int axis) { return (mask.sym_size(axis) + (kMaskTile - 1)) / kMaskTile; };
  return at::empty_symint({mask.sym_size(0), mask.sym_size(1), tiles(2), tiles(3), kWords},
                          mask.options().dtype(at::kLong));
}

at::Tensor empty_block_lists(const at::Tensor& layout, int64_t block_size) {
  const auto blocks = [&](int axis) { return static_cast<int>(layout.sym_size(axis).guard_int(__FILE__, __LINE__)); };
  const auto words = [&](int held, int streamed) {
    return cuda::attention::BlockLists::shaped(blocks(held), blocks(streamed), static_cast<int>(block_size))
        .matrix_words();
  };
  return at::empty_symint({layout.sym_size(0), layout.sym_size(1), words(2, 3) + words(3, 2)},
                          layout.options().dtype(at::kInt));
}

}  // namespace heddle::backends::flash
