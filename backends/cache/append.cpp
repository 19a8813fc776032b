#include <heddle/backends/cache/append.h>
#include <heddle/backends/runtime/kernels.h>

namespace heddle::backends {

void append_to_cache(const CachedHeads& fresh, const at::Tensor& slots, const CachedHeads& cached) {
  if constexpr (kWithCuda) {
    const bool are_rows_dense = fresh[0].stride(3) == 1 && fresh[1].stride(3) == 1;
    if (are_rows_dense && fresh[0].numel() > 0 && suits_kernels(fresh[0])) {
      return append_to_cache_cuda(fresh, slots, cached);
    }
  }
  for (size_t i = 0; i < fresh.size(); ++i) {
    cached[i].scatter_(2, slots.unsqueeze(1).unsqueeze(3).expand_as(fresh[i]), fresh[i]);
  }
}

}  // namespace heddle::backends
