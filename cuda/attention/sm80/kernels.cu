// Launches the kernels of a backward pass with mma.sync.

#include <heddle/cuda/attention/sm80/few_keys/kernels.h>
#include <heddle/cuda/attention/sm80/kernels.h>

namespace heddle::cuda::attention {
namespace sm80 {
namespace {

void backward(const BackwardParams& params, cudaStream_t stream) {
  backward_preprocess(params, params.geometry.batch_heads(), /*counters=*/0, stream);
  if (params.grad_key.data != nullptr) main_backward(params, stream);
  if (params.plan.query_gradient == QueryGradient::kAtomic) convert_dq_accumulator(params, stream);
  if (params.plan.query_gradient == QueryGradient::kSeparate) query_gradient(params, stream);
  if (params.grad_bias.data != nullptr) bias_gradient(params, stream);
}

}  // namespace
}  // namespace sm80

const Kernels kSm80Kernels{sm80::forward, sm80::plan_backward, sm80::backward};
const Kernels kFewKeysKernels{sm80::few_keys::forward, sm80::few_keys::plan_backward, sm80::few_keys::backward};

}  // namespace heddle::cuda::attention
