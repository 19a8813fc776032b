#pragma once

#include <heddle/core/api.h>

#include <memory>

namespace heddle {

namespace autograd {
class KeepSummaries;
}

/// Holds what the fused kernels' prepass finds of a `keep`: the tiles that it hides. Make one for a batch and give it
/// to every layer, and only the first runs that pass. Copies share their contents. A call with another `keep`, other
/// sizes or other tensors runs its own pass, as does one whose tensors have been changed in place, or were made in
/// inference mode, which records no such changes.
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
