#pragma once

// Copies of storages in pinned host memory, which travel on a side stream beside the work.
//
// LibTorch's own pinned allocator rounds each size up to a power of two, and reuses a block only once the GPU has
// reached its last copy, while the host is a step ahead. Either could double the memory. Here copies lie end to end in
// slabs, and a slab is reused at once, since one stream orders all copies.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include <optional>
#include <vector>

namespace heddle::autograd {

/// A copy that is on its way. It holds the device's memory until the stream that owns that memory has waited for it.
class Transit {
 public:
  Transit(c10::Storage storage, c10::Stream owner) : storage_(std::move(storage)), owner_(owner) {}
  Transit(const Transit&) = delete;
  Transit& operator=(const Transit&) = delete;
  ~Transit() { precede(owner_); }

  [[nodiscard]] const c10::Storage& storage() const { return storage_; }
  /// Makes a stream's later work wait for the copy.
  void precede(const c10::Stream& stream) const;

 private:
  friend class HostMemory;

  c10::Storage storage_;
  c10::Stream owner_;
  std::optional<c10::Event> done_;  ///< empty on the CPU
};

/// A storage's bytes on the host, in order. Its slabs are free again when it dies.
using HostCopy = std::vector<at::Tensor>;

class HostMemory {
 public:
  static constexpr int64_t kSlabBytes = 1LL << 26;

  explicit HostMemory(at::Device device, int64_t slab_bytes = kSlabBytes) : device_(device), slab_bytes_(slab_bytes) {}

  /// Returns room for a copy. In a dry run that is empty, and nothing travels.
  HostCopy allocate(int64_t bytes);
  /// Starts to write `copy` from a storage, after the work that is now on the stream `owner`.
  std::unique_ptr<Transit> send(c10::Storage storage, const c10::Stream& owner, const HostCopy& copy);
  /// Starts to write a new storage of the current stream from `copy`.
  std::unique_ptr<Transit> fetch(const HostCopy& copy, int64_t bytes);

  [[nodiscard]] c10::Stream current_stream() const;

 private:
  enum class Direction : uint8_t { kToHost, kToDevice };

  void start(Transit& transit, const HostCopy& copy, Direction direction);

  at::Device device_;
  int64_t slab_bytes_;
  std::optional<c10::Stream> side_stream_;
  std::vector<at::Tensor> slabs_;
  size_t open_slab_ = 0;
  int64_t used_bytes_ = 0;  ///< of the open slab
};

}  // namespace heddle::autograd
