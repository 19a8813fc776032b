#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/runtime/kernels_cuda.h>

namespace heddle::backends {

void fill_dropout_mask_cuda(const cuda::dropout::MaskParams& params, const at::Tensor& drawn_mask) {
  cuda::dropout::fill_mask(params, LaunchScope(drawn_mask).stream());
}

}  // namespace heddle::backends
