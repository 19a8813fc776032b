#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <heddle/backends/runtime/graph.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/training/captured_call.h>
#include <heddle/training/support/side_stream.h>

#include <map>

namespace heddle {
namespace {

// cuBLAS holds a workspace for each stream that it has seen, so a thread's captures all take the same one.
c10::Stream stream_of_captured_calls(c10::Device device) {
  thread_local std::map<c10::DeviceIndex, c10::Stream> streams;
  const c10::impl::VirtualGuardImpl guard(device.type());
  const c10::Device indexed = guard.getStream(device).device();
  if (!streams.contains(indexed.index())) streams.emplace(indexed.index(), guard.getStreamFromGlobalPool(indexed));
  return streams.at(indexed.index());
}

}  // namespace

CapturedCall::CapturedCall(c10::Device device, std::function<void()> function)
    : device_(device),
      function_(std::move(function)),
      captures_(backends::kWithCuda && device.is_cuda() && !at::globalContext().deterministicAlgorithms()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only a GPU that has failed throws, and that is caught
CapturedCall::~CapturedCall() {
  if (!std::exchange(graph_, nullptr)) return;
  try {
    if constexpr (backends::kWithCuda) backends::empty_cache_cuda();
  } catch (const c10::Error& error) {
    TORCH_WARN("heddle: a CUDA graph's memory cannot be freed: ", error.what_without_backtrace());
  }
}

void CapturedCall::operator()() {
  if (!captures_) return function_();
  const c10::DeviceGuard on_device(device_);
  // The first call loads libraries and fills caches, which a capture cannot.
  if (!std::exchange(is_warm_, true)) return training::run_on_stream(stream_of_captured_calls(device_), function_);
  if (!graph_) capture();
  graph_ ? graph_->replay() : function_();
}

void CapturedCall::capture() try {
  if constexpr (backends::kWithCuda) {
    training::run_on_stream(stream_of_captured_calls(device_),
                            [&] { graph_ = backends::capture_cuda(function_, /*sibling=*/nullptr); });
  }
} catch (const c10::Error& error) {
  captures_ = false;
  TORCH_WARN("heddle: the call runs without a CUDA graph, since its capture failed: ", error.what_without_backtrace());
}

}  // namespace heddle
