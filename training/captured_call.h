#pragma once

#include <c10/core/Device.h>
#include <heddle/core/api.h>

#include <functional>
#include <memory>

namespace heddle {

namespace backends {
class Graph;
}

/// Repeats a function without gradients from a CUDA graph, such as one step of decoding. The first call runs it
/// eagerly, the second captures it, and from there each call is a replay. A replay repeats only the GPU's work, so the
/// function must hold all of its state in tensors that it changes in place.
///
/// The function always runs eagerly on the CPU, and with LibTorch's deterministic algorithms, whose indexing
/// synchronizes with the GPU. If the capture fails, it runs eagerly too, with a warning.
class HEDDLE_API CapturedCall {
 public:
  CapturedCall(c10::Device device, std::function<void()> function);
  CapturedCall(const CapturedCall&) = delete;
  CapturedCall& operator=(const CapturedCall&) = delete;
  /// Gives the graph's memory back to the GPU.
  ~CapturedCall();

  void operator()();

 private:
  void capture();

  c10::Device device_;
  std::function<void()> function_;
  bool captures_;
  bool is_warm_ = false;
  std::shared_ptr<backends::Graph> graph_;
};

}  // namespace heddle
