#include <heddle/training/distributed/heartbeat.h>

#include <iostream>

namespace heddle::training {
namespace {

constexpr std::chrono::milliseconds kInterval{250};
// Silence is counted in this rank's own beats, so a machine that was suspended as a whole carries on.
constexpr int kSilentBeats = 60;
constexpr int kSilentBeatsAfterAnError = 8;

constexpr const char* kFailure = "heddle/failure";
constexpr const char* kFinished = "heddle/finished";
constexpr const char* kLeft = "heddle/left";

std::string pulse_of(int rank) { return "heddle/pulse/" + std::to_string(rank); }

}  // namespace

Heartbeat::Heartbeat(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size)
    : store_(store->clone()), rank_(rank), size_(size), thread_([this] {
        try {
          beat();
        } catch (const c10::Error& error) {
          give_up(std::string("rank 0 or its launcher has gone (") + error.what_without_backtrace() + ")");
        }
      }) {}

Heartbeat::~Heartbeat() {
  stage_ = std::uncaught_exceptions() > 0 ? Stage::kFailed : Stage::kFinished;
  thread_.join();
}

void Heartbeat::beat() {
  const int watched = (rank_ + 1) % size_;
  int64_t last_pulse = 0;
  int silent_beats = 0;
  bool has_finished = false;
  bool has_failed = false;
  while (true) {
    store_->add(pulse_of(rank_), 1);
    const bool finishes = stage_ == Stage::kFinished && !std::exchange(has_finished, true);
    if (store_->add(kFinished, finishes ? 1 : 0) == size_) return leave();
    if (store_->check({kFailure})) return give_up(store_->get_to_str(kFailure));

    const bool had_failed = std::exchange(has_failed, stage_ == Stage::kFailed);
    const int64_t pulse = store_->add(pulse_of(watched), 0);
    silent_beats = pulse == std::exchange(last_pulse, pulse) ? silent_beats + 1 : 0;
    // An exception may be NCCL's news of a death, so this rank takes the blame only once the other has beaten again.
    if (had_failed && silent_beats == 0) break;
    if (silent_beats >= (has_failed ? kSilentBeatsAfterAnError : kSilentBeats)) {
      store_->set(kFailure, c10::str("rank ", watched, " has died, or not answered for ",
                                     (silent_beats * kInterval).count() / 1000, " s"));
    }
    std::this_thread::sleep_for(kInterval);
  }
  const std::string own = c10::str("rank ", rank_, " stopped with an error");
  const std::string first = store_->compareSet(kFailure, "", own);
  if (first != own) give_up(first);
}

// Rank 0 may hold the store, so it goes last.
void Heartbeat::leave() {
  if (rank_ != 0) return store_->set(kLeft + std::to_string(rank_), "");
  for (int other = 1; other < size_; ++other) store_->wait({kLeft + std::to_string(other)}, kSilentBeats * kInterval);
}

void Heartbeat::give_up(const std::string& reason) const {
  std::cout.flush();
  std::cerr << c10::str("heddle: rank ", rank_, " stops, since ", reason, "\n");
  // Unless an exception is on its way out, other threads may be stuck in calls that none could reach.
  if (stage_ != Stage::kFailed) std::_Exit(1);
}

}  // namespace heddle::training
