#include <ATen/ops/constant_pad_nd.h>
#include <heddle/core/attention/blocks.h>

namespace heddle {

at::Tensor blocks_with_any(at::Tensor shown, int64_t block_size) {
  for (int pass = 0; pass < 2; ++pass) {
    const int64_t blocks = count_blocks(shown.size(-1), block_size);
    const int64_t padding = (blocks * block_size) - shown.size(-1);
    if (padding > 0) shown = at::constant_pad_nd(shown, {0, padding});
    shown = shown.unflatten(-1, {blocks, block_size}).any(-1).mT();
  }
  return shown.contiguous();
}

}  // namespace heddle
