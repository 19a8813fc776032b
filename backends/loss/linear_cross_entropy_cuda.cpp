#include <heddle/backends/loss/linear_cross_entropy.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/loss/launch.h>

namespace heddle::backends {

void LinearCrossEntropy::score_cuda(const Call& call, const Chunk& chunk) {
  const LaunchScope scope(chunk.logits);
  const at::Tensor target = chunk.target.contiguous();
  cuda::loss::cross_entropy({.type = element_type(chunk.logits),
                             .rows = chunk.logits.size(0),
                             .columns = static_cast<int>(chunk.logits.size(1)),
                             .classes = static_cast<int>(call.weight.size(0)),
                             .may_cluster = !WithoutHopper::is_active(),
                             .softcap = static_cast<float>(call.softcap),
                             .logits = address_of(chunk.logits),
                             .targets = address_of<int64_t>(target),
                             .ignore_index = call.ignore_index.expect_int(),
                             .losses = address_of<float>(chunk.losses),
                             .differentiates = chunk.differentiates,
                             .scale = static_cast<float>(chunk.scale),
                             .row_scales = address_of<float>(chunk.row_scales)},
                            scope.stream());
}

}  // namespace heddle::backends
