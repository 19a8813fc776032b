#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>
#include <heddle/autograd/saved/host_memory.h>
#include <heddle/autograd/support/dry_run.h>

#include <algorithm>

namespace heddle::autograd {
namespace {

// Each part of a copy is a view that holds its slab's storage.
bool is_free_slab(const at::Tensor& slab) { return slab.storage().use_count() == 1; }

}  // namespace

void Transit::precede(const c10::Stream& stream) const {
  if (done_) done_->block(stream);
}

c10::Stream HostMemory::current_stream() const {
  return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
}

HostCopy HostMemory::allocate(int64_t bytes) {
  HostCopy copy;
  if (is_dry_run()) return copy;
  while (bytes > 0) {
    if (slabs_.empty() || used_bytes_ == slab_bytes_ || is_free_slab(slabs_[open_slab_])) {
      open_slab_ = std::ranges::find_if(slabs_, is_free_slab) - slabs_.begin();
      used_bytes_ = 0;
      if (open_slab_ == slabs_.size()) {
        slabs_.push_back(at::empty({slab_bytes_}, at::dtype(at::kByte).pinned_memory(device_.is_cuda())));
      }
    }
    const int64_t size = std::min(bytes, slab_bytes_ - used_bytes_);
    copy.push_back(slabs_[open_slab_].narrow(0, used_bytes_, size));
    constexpr int64_t kAlignment = 512;  // Copy engines are slower at odd addresses.
    used_bytes_ = std::min((used_bytes_ + size + kAlignment - 1) / kAlignment * kAlignment, slab_bytes_);
    bytes -= size;
  }
  return copy;
}

std::unique_ptr<Transit> HostMemory::send(c10::Storage storage, const c10::Stream& owner, const HostCopy& copy) {
  auto transit = std::make_unique<Transit>(std::move(storage), owner);
  start(*transit, copy, Direction::kToHost);
  return transit;
}

std::unique_ptr<Transit> HostMemory::fetch(const HostCopy& copy, int64_t bytes) {
  const at::Tensor target = at::empty({bytes}, at::dtype(at::kByte).device(device_));
  auto transit = std::make_unique<Transit>(target.storage(), current_stream());
  start(*transit, copy, Direction::kToDevice);
  return transit;
}

void HostMemory::start(Transit& transit, const HostCopy& copy, Direction direction) {
  const at::Tensor whole = at::empty({0}, at::dtype(at::kByte).device(device_)).set_(transit.storage_);
  if (device_.is_cuda()) {
    if (!side_stream_) side_stream_ = c10::impl::VirtualGuardImpl(device_.type()).getStreamFromGlobalPool(device_);
    // The owner's earlier work writes what is sent, or still uses the memory that is fetched into.
    c10::Event ready(device_.type());
    ready.record(transit.owner_);
    ready.block(*side_stream_);
  }
  const c10::OptionalStreamGuard aside(side_stream_);
  int64_t first = 0;
  for (const at::Tensor& on_host : copy) {
    const at::Tensor on_device = whole.narrow(0, first, on_host.numel());
    const bool is_sent = direction == Direction::kToHost;
    (is_sent ? on_host : on_device).copy_(is_sent ? on_device : on_host, /*non_blocking=*/true);
    first += on_host.numel();
  }
  if (side_stream_) transit.done_.emplace(device_.type()).record(*side_stream_);
}

}  // namespace heddle::autograd
