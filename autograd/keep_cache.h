#pragma once

#include <heddle/core/api.h>

#include <memory>

namespace heddle {

namespace autograd {
class KeepSummaries;
}

/// Caches which tiles of the scores a `keep` expression hides, which the fused kernels find in a prepass. Make one for
/// each batch and pass it to every layer, so that only the first layer runs the prepass. Copies share their contents. A
/// call runs the prepass again if its `keep`, its sizes or its tensors differ, or if a tensor has been changed in
/// place. So does a call with a tensor from inference mode, which has no version counter.
class HEDDLE_API KeepCache {
 public:
  KeepCache();

  /// Returns how many results of the prepass the cache holds.
  [[nodiscard]] size_t size() const;

 private:
  friend class autograd::KeepSummaries;

  std::shared_ptr<autograd::KeepSummaries> summaries_;
};

}  // namespace heddle
