#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <functional>
#include <string>
#include <vector>

namespace heddle::training {

/// Bytes from one rank to another, in order, through a store.
class Mailbox {
 public:
  /// `name` keeps its keys apart from others in the store.
  Mailbox(c10::intrusive_ptr<c10d::Store> store, std::string name, int rank, int size);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(sent_.size()); }

  /// Sending does not wait for the receiver.
  void send(int to, std::string_view bytes);
  std::string receive(int from);

  /// Rank 0 combines all ranks' bytes, and every rank gets the result.
  std::string reduce(std::string_view bytes, const std::function<std::string(std::vector<std::string>)>& combine);

 private:
  [[nodiscard]] std::string key(int from, int to, uint64_t number) const;

  c10::intrusive_ptr<c10d::Store> store_;
  std::string name_;
  int rank_;
  std::vector<uint64_t> sent_;  ///< parts, by receiver
  std::vector<uint64_t> received_;
};

}  // namespace heddle::training
