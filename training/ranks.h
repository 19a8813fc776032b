#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <chrono>
#include <memory>
#include <string>

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

namespace heddle {

/// The processes that train together, as one of them sees it. Copies share one membership.
///
/// Every rank must make the same collective calls in the same order. Tensors on a GPU travel by NCCL, without making
/// the host wait. Everything else goes through the key-value store (c10d::Store), which suits small values and tests.
class HEDDLE_API Ranks {
 public:
  /// NCCL ends the job when a collective call takes longer than its timeout, which counts the wait for the other ranks.
  static constexpr std::chrono::seconds kDefaultTimeout{1800};

  /// A single rank, whose collective calls change nothing.
  Ranks();

  /// Ranks that rendezvous at `store`. With a c10d::HashStore they can be threads.
  Ranks(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, at::Device device,
        std::chrono::seconds timeout = kDefaultTimeout);

  /// Ranks on a process group of your own.
  Ranks(c10::intrusive_ptr<c10d::ProcessGroup> group, at::Device device);

  /// Joins the ranks that RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe, as torchrun sets them. Without them,
  /// it returns a single rank. A CUDA device without an index becomes cuda:LOCAL_RANK. It waits for the others for
  /// `timeout`, and at least five minutes.
  ///
  /// The ranks watch each other. When one dies, or leaves by an exception, the others print why and exit with
  /// status 1. Otherwise the last copy's destructor waits for them.
  static Ranks from_environment(at::Device device, std::chrono::seconds timeout = kDefaultTimeout);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] at::Device device() const;
  /// The ranks' process group, which is null for a rank that is alone.
  [[nodiscard]] const c10::intrusive_ptr<c10d::ProcessGroup>& group() const;

  /// Returns the sum of all ranks' tensors (an all-reduce), which must have the same shape. It has no gradient.
  [[nodiscard]] at::Tensor sum(const at::Tensor& tensor) const;
  /// Overwrites each rank's tensor with rank 0's.
  void broadcast(const at::Tensor& tensor) const;
  /// A differentiable all-to-all. `parts` is [size, ...]: part n is sent to rank n, and part n of the result is what
  /// rank n sent to this one.
  [[nodiscard]] at::Tensor exchange(const at::Tensor& parts) const;
  /// Returns every rank's `bytes`, in the order of the ranks.
  [[nodiscard]] std::vector<std::string> gather(const std::string& bytes) const;
  /// Whether `flag` is true on any rank.
  [[nodiscard]] bool any(bool flag) const;
  /// Throws c10::ValueError on every rank unless all give the same `value`. `what` names the value in the message.
  void require_same(const std::string& what, const std::string& value) const;
  /// As `require_same`, but only until it has passed for this `what`, so later calls make no round trip to the store.
  void require_same_once(const std::string& what, const std::string& value) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace heddle
