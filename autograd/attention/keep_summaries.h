#pragma once

#include <heddle/autograd/keep_cache.h>
#include <heddle/backends/runtime/stream_origin.h>
#include <heddle/core/attention/call.h>

#include <mutex>

namespace heddle::autograd {

/// The contents of a KeepCache.
class KeepSummaries {
 public:
  /// Returns the summary of a call's `keep`, which reads `tensors`. It runs the prepass unless the cache has its
  /// result.
  static at::Tensor find(const KeepCache& cache, const AttentionCall& call, const std::string& keep,
                         std::vector<at::Tensor> tensors);

  [[nodiscard]] size_t size() const;

 private:
  struct Entry {
    std::string description;
    std::vector<at::Tensor> tensors;
    std::vector<int64_t> versions;
    at::Tensor summary;
    backends::StreamOrigin origin;
  };

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace heddle::autograd
