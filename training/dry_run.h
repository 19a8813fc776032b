#pragma once

#include <c10/core/DeviceType.h>
#include <heddle/core/api.h>

#include <cstdint>
#include <limits>
#include <memory>

namespace heddle {

/// Measures the memory that a model and its step would take, without that memory and without a GPU. Within its scope,
/// the CPU tensors that this thread creates are counted. Large ones get no physical memory and are not computed, so
/// tensors' values are meaningless.
///
///   const DryRun dry_run(torch::kCUDA);
///   Model model = make_model();  // on the CPU
///   model->loss(tokens).backward();
///   dry_run.peak_bytes();
///
/// The count leaves out the allocator's fragmentation, the CUDA context and the libraries' workspaces. A process has
/// one dry run at a time, which leaves the CPU's generator as it was.
class HEDDLE_API DryRun {
 public:
  /// Heddle's operations allocate as they would on a device of this type. A tensor of more than `max_tensor_bytes`
  /// throws c10::OutOfMemoryError, and is counted in the peak.
  explicit DryRun(c10::DeviceType device, int64_t max_tensor_bytes = std::numeric_limits<int64_t>::max());
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();

  /// The bytes of the tensors that were made in this dry run, and are alive.
  [[nodiscard]] int64_t bytes() const;
  /// The highest value of `bytes` since the start, or since `reset_peak`.
  [[nodiscard]] int64_t peak_bytes() const;
  void reset_peak();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

}  // namespace heddle
