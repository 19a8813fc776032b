#pragma once

#include <heddle/core/api.h>
#include <heddle/training/ranks.h>

#include <memory>

namespace c10d {
class Logger;
class Reducer;
}  // namespace c10d
namespace torch::nn {
class Module;
}

namespace heddle {

/// Data parallelism, like PyTorch's DistributedDataParallel: every rank has a copy of the model, and their gradients
/// are averaged. Buckets of gradients are all-reduced while the rest of the backward pass runs.
///
///   for (const auto& batch : earlier_micro_batches) loss_of(batch).backward();  // accumulates, without communication
///   parallel.backward(loss_of(last_micro_batch));                               // averages all that has accumulated
class HEDDLE_API DataParallel {
 public:
  static constexpr int64_t kDefaultBucketBytes = 25 << 20;

  /// Copies rank 0's parameters and buffers to every rank. Move and freeze the model before this.
  DataParallel(const torch::nn::Module& model, Ranks ranks, int64_t bucket_bytes = kDefaultBucketBytes);

  /// `loss.backward()`, after which each gradient is the mean over the ranks. A parameter that some ranks did not use
  /// counts as zero there, and the gradient of one that no rank used stays as it is.
  void backward(const at::Tensor& loss);

  /// Averages the gradients that have already accumulated, as after a CapturedStep. It runs no backward pass.
  void average();

 private:
  Ranks ranks_;
  std::vector<at::Tensor> parameters_;
  std::shared_ptr<c10d::Reducer> reducer_;  ///< null when alone
  std::shared_ptr<c10d::Logger> logger_;
};

}  // namespace heddle
