#include <heddle/autograd/layers/delta_mixer.h>
#include <heddle/autograd/support/fused_operation.h>

namespace heddle::autograd {
namespace {

const FusedOperation<backends::DeltaMixer> kDeltaMixer("_delta_mixer_forward", "_delta_mixer_backward");

}  // namespace

at::Tensor run_delta_mixer(const backends::DeltaMixer::Call& call) { return kDeltaMixer(call).output; }

}  // namespace heddle::autograd
