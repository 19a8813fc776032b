#include <heddle/backends/cache/append.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/cache/launch.h>

namespace heddle::backends {

void append_to_cache_cuda(const CachedHeads& fresh, const at::Tensor& slots, const CachedHeads& cached) {
  const auto words_of = [](const at::Tensor& heads) { return heads_view(heads.view(at::kShort)); };
  const LaunchScope scope(slots);
  const at::Tensor rows = slots.contiguous();
  cuda::cache::append({.fresh = {words_of(fresh[0]), words_of(fresh[1])},
                       .cached = {words_of(cached[0]), words_of(cached[1])},
                       .slots = address_of<int64_t>(rows)},
                      scope.stream());
}

}  // namespace heddle::backends
