#pragma once

// Collective calls that run beside the GPU's other work, until their result is asked for.

#include <heddle/training/ranks.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace heddle::training {

class Transfer {
 public:
  Transfer() = default;

  /// Sends a tensor to the rank that is `distance` further round the ring, and receives from the one that is as far
  /// back. Both tensors are contiguous.
  static Transfer shift(const Ranks& ranks, int distance, const at::Tensor& sent, const at::Tensor& received);
  /// `parts` is [ranks, n]. Rank r gets the sum of all ranks' part r.
  static Transfer reduce_scatter(const Ranks& ranks, const at::Tensor& parts);
  /// Gives [ranks, n], of each rank's `part` [n].
  static Transfer all_gather(const Ranks& ranks, const at::Tensor& part);
  /// As in Ranks::exchange.
  static Transfer all_to_all(const Ranks& ranks, const at::Tensor& parts);

  /// Makes the current stream wait, and returns the result, which is undefined if there is no transfer.
  at::Tensor finish();

 private:
  Transfer(at::Tensor sent, at::Tensor received, c10::intrusive_ptr<c10d::Work> work)
      : sent_(std::move(sent)), received_(std::move(received)), work_(std::move(work)) {}

  at::Tensor sent_;
  at::Tensor received_;
  c10::intrusive_ptr<c10d::Work> work_;
};

}  // namespace heddle::training
