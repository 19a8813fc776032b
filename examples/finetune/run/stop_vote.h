#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <heddle/training/ranks.h>
#include <torch/types.h>

namespace heddle::finetune {

/// Lets all ranks stop after the same step. On GPUs the votes travel with the step and are read a step later, so that
/// the host neither asks the store nor waits for the work that it has just queued.
class StopVote {
 public:
  explicit StopVote(Ranks ranks) : ranks_(std::move(ranks)) {}

  /// Returns whether any rank has wanted to stop.
  bool count(bool wants_to_stop) {
    const at::Device device = ranks_.device();
    if (ranks_.size() == 1 || device.is_cpu()) return ranks_.any(wants_to_stop);
    arrived_.synchronize();
    if (votes_.defined() && votes_.item<float>() > 0) return true;
    votes_ = ranks_.sum(torch::full({1}, wants_to_stop ? 1.0 : 0.0, device)).to(at::kCPU, /*non_blocking=*/true);
    arrived_.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    return false;
  }

 private:
  Ranks ranks_;
  c10::Event arrived_{ranks_.device().type()};
  at::Tensor votes_;
};

}  // namespace heddle::finetune
