#pragma once

#include <heddle/core/api.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace heddle {

/// Holds the slopes of ALiBi (Press et al., 2021) for an attention module.
class HEDDLE_API AlibiImpl : public torch::nn::Cloneable<AlibiImpl> {
 public:
  explicit AlibiImpl(int64_t num_heads);

  void reset() override;

  /// `to` moves the slopes, but does not round them to another type.
  using torch::nn::Module::to;
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;

  /// A float32 buffer [num_heads] that starts with the paper's slopes. It is saved, and may be changed in place.
  at::Tensor slopes;

 private:
  int64_t num_heads_;
};

TORCH_MODULE(Alibi);

}  // namespace heddle
