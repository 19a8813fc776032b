#include <heddle/training/distributed/mailbox.h>

namespace heddle::training {
namespace {

// TCPStore takes no value above 8 MiB. A shorter part ends a message.
constexpr size_t kPartBytes = size_t{4} << 20U;

}  // namespace

Mailbox::Mailbox(c10::intrusive_ptr<c10d::Store> store, std::string name, int rank, int size)
    : store_(std::move(store)), name_(std::move(name)), rank_(rank), sent_(size), received_(size) {}

void Mailbox::send(int to, std::string_view bytes) {
  for (size_t start = 0; start <= bytes.size(); start += kPartBytes) {
    store_->set(key(rank_, to, sent_[to]++), std::string(bytes.substr(start, kPartBytes)));
  }
}

std::string Mailbox::receive(int from) {
  std::string bytes;
  for (size_t expected = 0; bytes.size() == expected; expected += kPartBytes) {
    const std::string part = key(from, rank_, received_[from]++);
    bytes += store_->get_to_str(part);
    store_->deleteKey(part);
  }
  return bytes;
}

std::string Mailbox::reduce(std::string_view bytes,
                            const std::function<std::string(std::vector<std::string>)>& combine) {
  if (rank_ != 0) {
    send(0, bytes);
    return receive(0);
  }
  std::vector all{std::string(bytes)};
  for (int from = 1; from < size(); ++from) all.push_back(receive(from));
  std::string result = combine(std::move(all));
  for (int to = 1; to < size(); ++to) send(to, result);
  return result;
}

std::string Mailbox::key(int from, int to, uint64_t number) const {
  return name_ + "/" + std::to_string(from) + "/" + std::to_string(to) + "/" + std::to_string(number);
}

}  // namespace heddle::training
