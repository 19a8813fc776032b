#include <ATen/ops/empty_like.h>
#include <heddle/training/distributed/transfer.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace heddle::training {
namespace {

// LibTorch renamed it after 2.11.
auto start_all_to_all(auto& group, at::Tensor received, at::Tensor sent, std::vector<int64_t> received_sizes,
                      std::vector<int64_t> sent_sizes) {
  if constexpr (requires { group.all_to_all_single(received, sent, received_sizes, sent_sizes); }) {
    return group.all_to_all_single(received, sent, received_sizes, sent_sizes);
  } else {
    return group.alltoall_base(received, sent, received_sizes, sent_sizes);
  }
}

}  // namespace

// A shift is an all-to-all in which all parts but one are empty, so that NCCL pairs the send with the receive.
Transfer Transfer::shift(const Ranks& ranks, int distance, const at::Tensor& sent, const at::Tensor& received) {
  const auto only = [&](int step, const at::Tensor& tensor) {
    std::vector<int64_t> sizes(ranks.size());
    sizes[(ranks.rank() + ranks.size() + step) % ranks.size()] = tensor.numel();
    return sizes;
  };
  return {sent, received,
          start_all_to_all(*ranks.group(), received.flatten(), sent.flatten(), only(-distance, received),
                           only(distance, sent))};
}

Transfer Transfer::reduce_scatter(const Ranks& ranks, const at::Tensor& parts) {
  if (!ranks.group()) return {parts, parts[0], {}};
  std::vector received{parts.new_empty({parts.size(1)})};
  std::vector<std::vector<at::Tensor>> sent{parts.unbind()};
  return {parts, received[0], ranks.group()->reduce_scatter(received, sent)};
}

Transfer Transfer::all_gather(const Ranks& ranks, const at::Tensor& part) {
  if (!ranks.group()) return {part, part.unsqueeze(0), {}};
  const at::Tensor all = part.new_empty({ranks.size(), part.size(0)});
  std::vector<std::vector<at::Tensor>> received{all.unbind()};
  std::vector sent{part};
  return {part, all, ranks.group()->allgather(received, sent)};
}

Transfer Transfer::all_to_all(const Ranks& ranks, const at::Tensor& parts) {
  const at::Tensor sent = parts.contiguous();
  const at::Tensor received = at::empty_like(sent, at::MemoryFormat::Contiguous);
  return {sent, received, start_all_to_all(*ranks.group(), received, sent, {}, {})};
}

at::Tensor Transfer::finish() {
  if (work_) work_->wait();
  return std::exchange(*this, {}).received_;
}

}  // namespace heddle::training
