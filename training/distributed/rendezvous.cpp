#include <heddle/training/distributed/rendezvous.h>

#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace heddle::training {
namespace {

constexpr const char* kTickets = "heddle/tickets";
constexpr const char* kJoining = "heddle/joining";
constexpr const char* kJoined = "heddle/joined";

std::string answer_to(int64_t ticket) { return "heddle/answer/" + std::to_string(ticket); }

}  // namespace

c10::intrusive_ptr<c10d::Store> meet(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                     std::chrono::seconds patience) {
  const auto part_named = [&](const std::string& attempt) {
    return c10::make_intrusive<c10d::PrefixStore>("attempt " + attempt, store);
  };
  const auto too_few = [&] {
    return c10::str("Ranks: fewer than WORLD_SIZE = ", size, " ranks joined within ", patience.count(), " s");
  };
  if (rank != 0) {
    try {
      const std::string answer = answer_to(store->add(kTickets, 1));
      store->wait({answer}, patience);
      auto own = part_named(store->get_to_str(answer));
      own->add(kJoining, 1);
      own->wait({kJoined}, patience);
      return own;
    } catch (const c10::DistStoreError&) {
      TORCH_CHECK(false, too_few());
    }
  }

  const std::string attempt = std::to_string(store->add("heddle/attempts", 1));
  auto own = part_named(attempt);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  // The tickets of earlier attempts get answers too, which nobody reads.
  for (int64_t answered = 0; own->add(kJoining, 0) < size - 1;) {
    TORCH_CHECK(std::chrono::steady_clock::now() < deadline, too_few());
    for (const int64_t tickets = store->add(kTickets, 0); answered < tickets;)
      store->set(answer_to(++answered), attempt);
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  own->set(kJoined, "");
  return own;
}

}  // namespace heddle::training
