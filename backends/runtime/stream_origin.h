#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <memory>

namespace heddle::backends {

/// Remembers where a GPU wrote some cached tensors, so that other streams and CUDA graphs can read them safely.
class StreamOrigin {
 public:
  /// Marks the present end of the device's current stream. On the CPU it does nothing.
  explicit StreamOrigin(at::Device device);

  /// Whether the tensors are written by the time that the current stream could read them. What was made while a graph
  /// was captured is not, outside that capture.
  [[nodiscard]] bool is_readable() const;

  /// Makes the current stream wait for the mark, and keeps the allocator from reusing the tensors' memory while that
  /// stream reads them.
  void share_with_current_stream(std::initializer_list<at::Tensor> tensors) const;

 private:
  at::Device device_;
  uint64_t capture_ = 0;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<c10::Event> written_;
};

/// Tells the graph that the device's current stream is being captured in from all others. It is 0 when there is none.
uint64_t capture_id(at::Device device);

uint64_t capture_id_cuda(at::Device device);

}  // namespace heddle::backends
