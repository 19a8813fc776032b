#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <thread>

namespace heddle::training {

/// Ends this process, with a message, when another rank has died. A collective call would wait for it without end.
///
/// A thread of each rank counts up a key in the store, and watches the next rank's.
class Heartbeat {
 public:
  Heartbeat(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  /// Waits for all ranks to get here. During an exception it tells them instead.
  ~Heartbeat();

 private:
  enum class Stage : uint8_t { kWorking, kFinished, kFailed };

  void beat();
  void leave();
  void give_up(const std::string& reason) const;

  c10::intrusive_ptr<c10d::Store> store_;  ///< a connection of its own
  int rank_;
  int size_;
  std::atomic<Stage> stage_ = Stage::kWorking;
  std::thread thread_;
};

}  // namespace heddle::training
