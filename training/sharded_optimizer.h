#pragma once

#include <heddle/core/api.h>
#include <heddle/training/optimizer.h>
#include <heddle/training/ranks.h>

#include <memory>

namespace torch::nn {
class Module;
}

namespace heddle {

/// FusedAdamW and DataParallel in one, where each rank holds only its shard, or part, of the gradients, the master
/// weights and the moments, as in ZeRO stage 2 (Rajbhandari et al., 2020). `param_groups()` holds those parts, not the
/// model's parameters. Every rank must make the same calls.
///
///   optimizer.zero_grad();
///   for (const auto& batch : micro_batches) optimizer.backward(loss_of(batch) / micro_batches.size());
///   optimizer.clip_and_step(1.0);  // and then gathers the new weights into the model
class HEDDLE_API ShardedAdamW final : public FusedAdamW {
 public:
  static constexpr int64_t kDefaultBucketBytes = 100 << 20;

  /// Copies rank 0's model to every rank, shards the trainable parameters in `groups`, and casts the model's copies of
  /// the matrices among them to `weight_type`, for use under autocast. Move and freeze the model before this. A later
  /// change of its weights, as by `load_weights`, reaches the master weights in the precision of `weight_type`.
  ShardedAdamW(const torch::nn::Module& model, const std::vector<torch::optim::OptimizerParamGroup>& groups,
               Ranks ranks, at::ScalarType weight_type = at::kFloat, int64_t bucket_bytes = kDefaultBucketBytes);
  /// Makes a single group of all the model's parameters.
  ShardedAdamW(const torch::nn::Module& model, const torch::optim::AdamWOptions& options, Ranks ranks,
               at::ScalarType weight_type = at::kFloat, int64_t bucket_bytes = kDefaultBucketBytes);
  ShardedAdamW(const ShardedAdamW&) = delete;
  ShardedAdamW& operator=(const ShardedAdamW&) = delete;
  ~ShardedAdamW() override;

  /// Runs the backward pass, and meanwhile reduce-scatters the ranks' mean gradient and adds it to the parts'
  /// gradients. The model's own parameters are left without gradients. A parameter that some ranks did not use counts
  /// as zero there, and one that none used gets no gradient.
  void backward(const at::Tensor& loss);

  /// Returns this rank's part of a parameter's master weights, or an undefined tensor if it does not train.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& parameter) const;
  /// All-gathers the ranks' parts of a tensor that has the parameter's shape, such as its master weights or their
  /// gradient.
  [[nodiscard]] at::Tensor gather(const at::Tensor& parameter, const at::Tensor& part) const;
  /// Returns this rank's part of a tensor that has a parameter's shape.
  [[nodiscard]] at::Tensor cut(const at::Tensor& whole) const;
  /// Sets a parameter, and its master weights in full precision.
  void set_master(const at::Tensor& parameter, const at::Tensor& whole) const;

 private:
  class State;

  ShardedAdamW(std::unique_ptr<State> state, const std::vector<torch::optim::OptimizerParamGroup>& groups);

  void before_step() override;
  [[nodiscard]] at::Tensor whole_norm(const at::Tensor& own) const override;
  void after_step() override;

  std::unique_ptr<State> shards_;
};

}  // namespace heddle
