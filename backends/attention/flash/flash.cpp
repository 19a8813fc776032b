#include <ATen/ops/empty.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/geometry.h>
#include <heddle/backends/runtime/kernels.h>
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
  if (std::string lack = lack_of_kernels(query.device()); !lack.empty()) {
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
  return refuse_huge_counts(call);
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
        .words_per_head();
  };
  return at::empty_symint({layout.sym_size(0), layout.sym_size(1), words(2, 3) + words(3, 2)},
                          layout.options().dtype(at::kInt));
}

}  // namespace heddle::backends::flash
