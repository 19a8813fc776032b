#pragma once

// The layers and the initialization that the families share.

#include <heddle/training/activation_checkpoint.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/normalization.h>

namespace heddle::models {

inline torch::nn::LayerNorm layer_norm(int64_t width, double eps) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}).eps(eps));
}

/// Returns `block(x)`, which the backward pass runs again if `is_checkpointed`.
inline torch::Tensor run_block(bool is_checkpointed, const std::function<torch::Tensor(const torch::Tensor&)>& block,
                               const torch::Tensor& x) {
  return is_checkpointed ? checkpoint_activations(block, x) : block(x);
}

/// Initializes a module as GPT-2 and BERT do, with small normal weights and zero biases.
inline void initialize(torch::nn::Module& module) {
  const torch::NoGradGuard no_grad;
  for (const auto& parameter : module.named_parameters()) {
    if (parameter->dim() >= 2) parameter->normal_(0, 0.02);
    if (parameter.key().ends_with("bias")) parameter->zero_();
  }
}

}  // namespace heddle::models
