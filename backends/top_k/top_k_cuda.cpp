#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/backends/top_k/top_k.h>
#include <heddle/core/attention/blocks.h>
#include <heddle/core/support/tensors.h>
#include <heddle/cuda/top_k/launch.h>

#include <algorithm>

namespace heddle::backends::top_k {

at::Tensor block_means_cuda(const at::Tensor& tokens, const at::Tensor& counted, int64_t block_size) {
  using cuda::top_k::kVector;
  const LaunchScope scope(tokens);
  const at::Tensor flags = counted.defined() ? counted.contiguous() : counted;
  at::Tensor means = tokens.new_empty(
      {tokens.size(0), tokens.size(1), count_blocks(tokens.size(2), block_size), tokens.size(3)}, at::kFloat);
  cuda::top_k::block_means({.type = element_type(tokens),
                            .tokens = heads_view(tokens),
                            .is_aligned = tokens.size(3) % kVector == 0 && has_aligned_rows(tokens, kVector),
                            .block_size = static_cast<int>(block_size),
                            .counted = address_of<bool>(flags),
                            .means = address_of<float>(means)},
                           scope.stream());
  return means;
}

at::Tensor keep_highest_cuda(const at::Tensor& scores, int64_t k, bool is_causal) {
  const LaunchScope scope(scores);
  at::Tensor layout = empty_contiguous(scores, at::kBool);
  cuda::top_k::keep_highest({.scores = address_of<float>(scores),
                             .layout = address_of<bool>(layout),
                             .matrices = scores.size(0) * scores.size(1),
                             .rows = static_cast<int>(scores.size(2)),
                             .columns = static_cast<int>(scores.size(3)),
                             .k = static_cast<int>(std::min(k, scores.size(3))),
                             .is_causal = is_causal},
                            scope.stream());
  return layout;
}

}  // namespace heddle::backends::top_k
