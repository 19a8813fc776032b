#pragma once

// What the ledger (ledger.h) knows of each storage that a node saves, or that a recomputation reads.

#include <heddle/autograd/saved/host_memory.h>

#include <functional>
#include <memory>

namespace heddle::autograd {

/// What it costs the backward pass to get a dropped tensor again, cheapest first.
enum class Cost : uint8_t {
  kNothing,      ///< The backward pass takes an undefined tensor in its place.
  kElementwise,  ///< one pass over memory, such as a norm or a cast
  kGemm,
  kAttention,
  kNotRecomputed,
};

struct Buffer;

/// A tensor as a view of a Buffer, whose bytes may be elsewhere for now. It is undefined without one.
struct BufferView {
  std::shared_ptr<Buffer> buffer;
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t offset = 0;
  caffe2::TypeMeta type;
  c10::DispatchKeySet keys;
  bool requires_grad = false;
};

/// A function of tensors that computes some buffers again, in the same layout.
struct Recipe {
  using Function = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&)>;

  Function function;
  std::vector<BufferView> arguments;
  std::vector<std::weak_ptr<Buffer>> results;
};

/// The contents of one storage, as they were at one version.
struct Buffer {
  Buffer(const at::Tensor& tensor, c10::Stream current)
      : identity(tensor.storage().getWeakStorageImpl()),
        counter(tensor.unsafeGetTensorImpl()->version_counter()),
        version(counter.current_version()),
        bytes(static_cast<int64_t>(tensor.storage().nbytes())),
        device(tensor.device()),
        stream(current) {}

  [[nodiscard]] bool is_unchanged() const { return counter.current_version() == version; }

  c10::weak_intrusive_ptr<c10::StorageImpl> identity;  ///< the forward pass's storage
  c10::VariableVersion counter;
  uint32_t version;
  int64_t bytes;
  at::Device device;
  c10::Stream stream;  ///< the stream of the forward pass

  bool is_saved = false;  ///< whether a node saves it; otherwise it is only a stage of a recomputation
  c10::Storage storage;   ///< null unless it is saved, and on the device

  Cost cost = Cost::kNotRecomputed;
  std::shared_ptr<Recipe> recipe;
  size_t result = 0;  ///< its place among the recipe's results
  int depth = 0;      ///< the most recipes that run one after another to compute it

  std::optional<HostCopy> on_host;
  std::unique_ptr<Transit> arrival;  ///< its copy back from the host, until a node reads it
};

}  // namespace heddle::autograd
