#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/runtime/kernels_cuda.h>

namespace heddle::backends {

void fill_dropout_mask_cuda(const cuda::dropout::MaskParams& params, const at::Tensor& keeps) {
  cuda::dropout::fill_mask(params, LaunchScope(keeps).stream());
}

}  // namespace heddle::backends
