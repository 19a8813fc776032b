#pragma once

#include <functional>
#include <memory>

namespace heddle::backends {

/// GPU work that has been captured, with the memory that it allocated.
class Graph {
 public:
  virtual ~Graph() = default;

  /// Runs the work on the current stream.
  virtual void replay() = 0;
};

/// Captures what `work` puts on the current stream, which is not the default one. The graph shares its memory with a
/// `sibling`, if there is one. Throws c10::Error if the work would make the host wait for the GPU.
std::shared_ptr<Graph> capture_cuda(const std::function<void()>& work, Graph* sibling);

/// Gives the memory that LibTorch has cached back to the GPU, since a graph cannot use it.
void empty_cache_cuda();

}  // namespace heddle::backends
