#pragma once

// Holds the tensors that our autograd nodes save to a budget of bytes. The graph stays whole, so gradients, hooks and
// sums in GEMMs are as without a budget.
//
// A node saves views of Buffers in place of tensors, and an operation offers Recipes for its results (recipes.h). A
// buffer counts once nothing else holds its storage, which leaves out weights and whatever the caller still has. Before
// each operation, while the buffers that count exceed the budget, the ledger drops the one that is cheapest to
// recompute. If none has a recipe, it sends the oldest to the host. A node's backward pass then restores what it reads,
// and starts to fetch what the next nodes will. Dropout's seeds and masks are arguments of the recipes, so no generator
// is involved.

#include <heddle/autograd/saved/buffer.h>

#include <array>
#include <deque>
#include <mutex>
#include <unordered_map>

namespace heddle::autograd {

/// The saved tensors of one forward pass.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  struct Limits {
    at::Device device = at::kCPU;  ///< Tensors on other devices stay as they are.
    int64_t bytes = 0;
    Cost dearest = Cost::kGemm;  ///< Recipes that cost more are ignored.
    bool offloads = false;
    bool prefers_offloading = false;  ///< to dropping what a GEMM or attention recomputes
    int64_t piece_bytes = 0;
  };

  /// By Cost, the bytes that have left the device. Those of kNotRecomputed have gone to the host.
  using Tally = std::array<int64_t, static_cast<size_t>(Cost::kNotRecomputed) + 1>;

  Ledger(const Limits& limits, std::shared_ptr<HostMemory> host) : limits_(limits), host_(std::move(host)) {}

  /// This thread's ledger, or null.
  static Ledger*& current();
  /// This thread's ledger if autograd is recording, or null.
  static Ledger* recording();
  /// The most bytes of an MLP's hidden tensor, or of a loss's logits, that this thread may make at once. 0 is no limit.
  static int64_t piece_bytes();

  /// Returns what a node saves in place of `tensors`. `restore_saved` gives them back.
  std::vector<at::Tensor> save(const std::vector<at::Tensor>& tensors);
  /// Returns any other node's saved tensors as they are.
  static std::vector<at::Tensor> restore_saved(std::vector<at::Tensor> saved);

  /// Says that `function(arguments)` gives each of the `results` that is defined. The offer holds only if every
  /// argument is saved already, or has a recipe itself. A scalar and a stand-in are never worth recomputing.
  void offer(Cost cost, const std::vector<at::Tensor>& arguments, const std::vector<at::Tensor>& results,
             Recipe::Function function);
  /// Says that no backward pass needs a saved tensor.
  void offer_to_drop(const at::Tensor& tensor);

  /// Drops and offloads buffers until the others fit the budget.
  void make_room();
  /// Ends the forward pass, and returns what has left the device.
  Tally close();

 private:
  struct Receipt;

  /// Returns null for a storage that is unknown, or has been written to since.
  [[nodiscard]] std::shared_ptr<Buffer> find(const at::Tensor& tensor) const;
  std::shared_ptr<Buffer> find_or_add(const at::Tensor& tensor);
  void count_released_buffers();
  void evict(const std::shared_ptr<Buffer>& buffer);
  /// Copies in either direction may hold this much beyond the budget, which lets them overlap a block's work.
  [[nodiscard]] int64_t bytes_in_transit() const { return 2 * largest_offloaded_; }

  at::Tensor restore(const BufferView& view);
  c10::Storage restore(Buffer& buffer);
  c10::Storage recompute(Buffer& buffer);
  void prefetch();

  Limits limits_;
  std::shared_ptr<HostMemory> host_;
  std::mutex mutex_;  ///< Backward passes run in other threads.

  std::vector<std::shared_ptr<Buffer>> in_use_;  ///< the buffers whose storages something else holds, oldest first
  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Buffer>> by_storage_;  ///< an index of `in_use_`
  std::vector<std::weak_ptr<Buffer>> counted_;                                     ///< oldest first
  std::deque<std::unique_ptr<Transit>> leaving_;
  std::vector<std::weak_ptr<Buffer>> offloaded_;  ///< oldest first, until they are fetched
  std::vector<std::weak_ptr<Buffer>> arriving_;
  int64_t largest_offloaded_ = 0;
  Tally tally_{};
};

}  // namespace heddle::autograd
