#include <c10/core/impl/VirtualGuardImpl.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/runtime/stream_origin.h>

namespace heddle::backends {
namespace {

c10::Stream current_stream(at::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

}  // namespace

uint64_t capture_id([[maybe_unused]] at::Device device) {
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return capture_id_cuda(device);
  }
  return 0;
}

StreamOrigin::StreamOrigin(at::Device device) : device_(device), capture_(capture_id(device)) {
  if (!device.is_cuda()) return;
  stream_ = current_stream(device);
  written_ = std::make_shared<c10::Event>(device.type());
  written_->record(*stream_);
}

bool StreamOrigin::is_readable() const { return capture_ == 0 || capture_ == capture_id(device_); }

void StreamOrigin::share_with_current_stream(std::initializer_list<at::Tensor> tensors) const {
  if (!stream_) return;
  const c10::Stream reader = current_stream(device_);
  // A capture cannot wait for work outside it, and need not: a graph's inputs are ready before it is replayed.
  if (reader == stream_ || capture_ != capture_id(device_)) return;
  written_->block(reader);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) tensor.record_stream(reader);
  }
}

}  // namespace heddle::backends
