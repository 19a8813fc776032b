#include <heddle/autograd/layers/delta_mixer.h>
#include <heddle/autograd/saved/recipes.h>
#include <heddle/autograd/support/fused_operation.h>

namespace heddle::autograd {
namespace {

// The mixer's time grows with the tokens as that of a projection does, and it saves as much.
const FusedOperation<backends::DeltaMixer> kDeltaMixer("_delta_mixer_forward", "_delta_mixer_backward",
                                                       offer_results<backends::DeltaMixer, Cost::kGemm>);

}  // namespace

backends::DeltaMixer::Outputs run_delta_mixer(const backends::DeltaMixer::Call& call) {
  const backends::DeltaMixer::Outputs outputs = kDeltaMixer(call);
  return {.output = outputs.output, .float8 = outputs.float8};
}

}  // namespace heddle::autograd
