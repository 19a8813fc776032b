#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>
#include <heddle/backends/runtime/graph.h>

namespace heddle::backends {
namespace {

struct TorchGraph : Graph {
  void replay() override { graph.replay(); }

  at::cuda::CUDAGraph graph;
};

// A wait that reaches CUDA spoils the capture beyond repair. In this mode LibTorch throws before it.
void run_without_waiting(const std::function<void()>& work) {
  c10::cuda::WarningState& state = c10::cuda::warning_state();
  const auto restore =
      c10::make_scope_exit([&, mode = state.get_sync_debug_mode()] { state.set_sync_debug_mode(mode); });
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
  work();
}

}  // namespace

std::shared_ptr<Graph> capture_cuda(const std::function<void()>& work, Graph* sibling) {
  const auto made = std::make_shared<TorchGraph>();
  made->graph.capture_begin(
      sibling != nullptr ? static_cast<TorchGraph*>(sibling)->graph.pool() : at::cuda::graph_pool_handle(),
      cudaStreamCaptureModeThreadLocal);
  try {
    run_without_waiting(work);
  } catch (...) {
    made->graph.capture_end();
    throw;
  }
  made->graph.capture_end();
  return made;
}

void empty_cache_cuda() { c10::cuda::CUDACachingAllocator::emptyCache(); }

}  // namespace heddle::backends
